"""Runs a list of operations in one call, with no Python between them and without the GIL."""

from typing import Any, NamedTuple

from loraplex.kernels.cpu import attention, decoding, elementwise, lora, matmul, rowwise
from loraplex.kernels.cpu.compiler import kernel
from loraplex.kernels.cpu.operands import Step, reader, to_words
from loraplex.kernels.cpu.simd import Array, address, scratch, start, table_at
from loraplex.kernels.cpu.team import WORDS, assemble, dismiss


class SetRows(NamedTuple):
    """The operations that follow have that many rows."""

    num_rows: int


_KINDS = (
    matmul.Product,
    lora.Deltas,
    lora.Rescale,
    rowwise.AddNorm,
    rowwise.Activate,
    rowwise.RotateAndStore,
    attention.Attend,
    elementwise.Elementwise,
    SetRows,
)
_product, _deltas, _rescale, _norm, _activate, _rotate, _attend, _elementwise, _ = map(
    reader, _KINDS
)
_step, _codes = reader(Step), reader(decoding.Codes)
PRODUCT_SIZE = len(matmul.Product._fields)
_TEAM_FLOATS = 2 * WORDS


def encode(operation: Any, *more: Any) -> list[int]:
    """Its length in words, its kind, and its operands. A program is these, end to end.

    A Product is followed by its Codes.
    """
    words = [word for operands in (operation, *more) for word in to_words(operands)]
    return [2 + len(words), _KINDS.index(type(operation)), *words]


@kernel
def run(program: Array, step_words: Array, threads: int) -> tuple[float, float]:
    """Returns the seconds that it took, and the CPU seconds that its threads got."""
    step, at, team = _step(start(step_words)), 0, table_at(address(scratch(_TEAM_FLOATS)))
    assemble(team, threads)
    while at < len(program):
        kind, words = program[at + 1], start(program) + (at + 2)
        if kind == 0:
            matmul.multiply(team, step, _product(words), _codes(words + PRODUCT_SIZE))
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
        elif kind == 6:
            attention.attend(team, step, _attend(words))
        elif kind == 7:
            elementwise.run(team, step, _elementwise(words))
        else:
            step_words[0] = words[0]
            step = _step(start(step_words))
        at += program[at]
    return dismiss(team)
