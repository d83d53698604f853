"""Runs a list of operations in one call, with no Python between them and without the GIL."""

from typing import Any

from loraplex.kernels.cpu import attention, lora, matmul, rowwise
from loraplex.kernels.cpu.compiler import kernel
from loraplex.kernels.cpu.operands import Step, reader, to_words
from loraplex.kernels.cpu.simd import Array, address, scratch, start, table_at
from loraplex.kernels.cpu.team import WORDS, assemble, dismiss

_KINDS = (
    matmul.Product,
    lora.Deltas,
    lora.Rescale,
    rowwise.AddNorm,
    rowwise.Activate,
    rowwise.RotateAndStore,
    attention.Attend,
)
_product, _deltas, _rescale, _norm, _activate, _rotate, _attend = map(reader, _KINDS)
_step = reader(Step)
_TEAM_FLOATS = 2 * WORDS


def encode(operation: Any) -> list[int]:
    """Its length in words, its kind, and its operands. A program is these, end to end."""
    return [2 + len(operation), _KINDS.index(type(operation)), *to_words(operation)]


@kernel
def run(program: Array, step_words: Array, threads: int) -> tuple[float, float]:
    """Returns the seconds that it took, and the CPU seconds that its threads got."""
    step, at, team = _step(start(step_words)), 0, table_at(address(scratch(_TEAM_FLOATS)))
    assemble(team, threads)
    while at < len(program):
        kind, words = program[at + 1], start(program) + (at + 2)
        if kind == 0:
            matmul.multiply(team, step, _product(words))
        elif kind == 1:
            lora.add_deltas(team, step, _deltas(words), False)
        elif kind == 2:
            lora.rescale(team, step, _rescale(words))
        elif kind == 3:
            rowwise.add_norm(team, step, _norm(words))
        elif kind == 4:
            rowwise.activate(team, step, _activate(words))
        elif kind == 5:
            rowwise.rotate_and_store(team, step, _rotate(words))
        else:
            attention.attend(team, step, _attend(words))
        at += program[at]
    return dismiss(team)
