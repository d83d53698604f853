"""Runs a short list of vector instructions on each row, for the code between two projections."""

import enum
import math
from typing import NamedTuple

import numpy as np
import torch

from loraplex.kernels.cpu.compiler import inlined, routine
from loraplex.kernels.cpu.operands import Ints, Step
from loraplex.kernels.cpu.simd import (
    LANES,
    Pointer,
    exp,
    floats_at,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from loraplex.kernels.cpu.team import SIZE, parallel
from loraplex.kernels.layout import NO_COLUMN


class Opcode(enum.IntEnum):
    COPY = 0
    ADD = 1
    SUBTRACT = 2
    MULTIPLY = 3
    DIVIDE = 4
    MAXIMUM = 5  # which keeps a NaN in its second operand
    SIGMOID = 6
    GELU = 7
    SQRT = 8
    SUM = 9  # into one number
    GATHER = 10  # first[second], where the second holds whole numbers or NO_COLUMN


# An operand is a slot, a first column, and a step of 1 along the row or 0 to repeat one number.
# The slots after these two are the inputs, and then the outputs.
CONSTANTS, TEMPORARIES, FIRST_INPUT = range(3)
MAX_TASKS = 64
_INSTRUCTION_SIZE = 11
# erfc(z) = exp(-z * z) * this polynomial in 1 / (1 + _ERFC_RATE * z), to within 1.5e-7.
# Abramowitz and Stegun, 7.1.26.
_ERFC = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_ERFC_RATE = 0.3275911


class RowProgram(NamedTuple):
    # [instructions, 11] int64: the opcode, a length, the result's operand, and two more operands
    instructions: torch.Tensor
    constants: torch.Tensor  # fp32
    num_temporaries: int
    widths: tuple[int, ...]  # of the outputs


class Elementwise(NamedTuple):
    instructions: Ints
    num_instructions: int
    slots: Ints  # for each, its address, its bytes for each row, and its bytes for each task


@inlined
def _gelu(x: Pointer) -> Pointer:
    size = maximum(splat(0.0) - x, x)
    t = splat(1.0) / (splat(1.0) + size * splat(_ERFC_RATE * math.sqrt(0.5)))
    series = splat(0.0)
    for coefficient in _ERFC:
        series = (series + splat(coefficient)) * t
    return maximum(splat(0.0), x) - splat(0.5) * size * series * exp(splat(-0.5) * x * x)


@routine
def _map(
    opcode: int, n: int, out: Pointer, a: Pointer, a_step: int, b: Pointer, b_step: int
) -> None:
    for i in range(0, n, LANES):
        x = load(a + i, n - i) if a_step else splat(a[0])
        y = load(b + i, n - i) if b_step else splat(b[0])
        if opcode == Opcode.MULTIPLY:
            x = x * y
        elif opcode == Opcode.ADD:
            x = x + y
        elif opcode == Opcode.SUBTRACT:
            x = x - y
        elif opcode == Opcode.DIVIDE:
            x = x / y
        elif opcode == Opcode.MAXIMUM:
            x = maximum(x, y)
        elif opcode == Opcode.SIGMOID:
            x = splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))
        elif opcode == Opcode.GELU:
            x = _gelu(x)
        store(out + i, x, n - i)


@inlined
def _find(slots: Pointer, operand: Pointer, row: int, task: int) -> Pointer:
    slot = slots + 3 * operand[0]
    return floats_at(slot[0] + row * slot[1] + task * slot[2]) + operand[1]


@parallel
def _run_rows(task: int, tasks: int, num_rows: int, op: Elementwise) -> None:
    for row in range(num_rows * task // tasks, num_rows * (task + 1) // tasks):
        for number in range(op.num_instructions):
            words = op.instructions + number * _INSTRUCTION_SIZE
            opcode, n, out = words[0], words[1], _find(op.slots, words + 2, row, task)
            a, b = _find(op.slots, words + 5, row, task), _find(op.slots, words + 8, row, task)
            if opcode == Opcode.SUM:
                total = splat(0.0)
                for i in range(0, n, LANES):
                    total = total + load(a + i, n - i)
                out[0] = lane_sum(total)
            elif opcode == Opcode.SQRT:
                for i in range(n):
                    out[i] = np.sqrt(a[i * words[7]])
            elif opcode == Opcode.GATHER:
                for i in range(n):
                    out[i] = 0 if b[i] == NO_COLUMN else a[int(b[i])]
            else:
                _map(opcode, n, out, a, words[7], b, words[10])


@inlined
def run(team: Pointer, step: Step, op: Elementwise) -> None:
    tasks = min(MAX_TASKS, 2 * team[SIZE], step.num_rows)
    _run_rows(team, tasks, (tasks, step.num_rows, op))


def joining(widths: tuple[int, ...]) -> RowProgram:
    """Lays inputs of those widths side by side."""
    out = FIRST_INPUT + len(widths)
    instructions = [
        (Opcode.COPY, width, out, sum(widths[:i]), 1, *(FIRST_INPUT + i, 0, 1) * 2)
        for i, width in enumerate(widths)
    ]
    return RowProgram(torch.tensor(instructions), torch.empty(0), 0, (sum(widths),))


def gathering(order: torch.Tensor) -> RowProgram:
    """Takes those columns of its input."""
    operands = (FIRST_INPUT + 1, 0, 1, FIRST_INPUT, 0, 1, CONSTANTS, 0, 1)
    instructions = torch.tensor([(Opcode.GATHER, len(order), *operands)])
    return RowProgram(instructions, order.float(), 0, (len(order),))
