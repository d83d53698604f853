"""Arithmetic on one token's numbers, as a graph, and its translation into `RowProgram`s.

Every value that is computed gets its own range of column numbers. An operand lists columns, so
slices, broadcasts and joins need no operations of their own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from loraplex.kernels.cpu.elementwise import (
    CONSTANTS,
    FIRST_INPUT,
    TEMPORARIES,
    Opcode,
    RowProgram,
)

# An operand that breaks into stretches shorter than this, on average, is gathered first.
_LEAST_STRETCH = 4


class Operand(NamedTuple):
    numbers: np.ndarray  # columns, or fp32 constants
    sources: tuple["Value", ...] = ()  # that those columns are in. None for constants


@dataclass(frozen=True, eq=False)
class Value:
    """Without an opcode it comes from outside. A SUM adds up equal parts of a whole value."""

    start: int
    width: int
    opcode: Opcode | None = None
    operands: tuple[Operand, ...] = ()

    @property
    def sources(self) -> list["Value"]:
        return [source for operand in self.operands for source in operand.sources]


def translate(
    values: Sequence[Value], inputs: Sequence[Value], outputs: Sequence[Value]
) -> RowProgram:
    """Computes `values` in order. They include the outputs, and need nothing but the inputs."""
    writer = _Writer(
        {value: (slot, 0) for slot, value in enumerate((*inputs, *outputs), FIRST_INPUT)}
    )
    for value in values:
        writer.compute(value)
    constants = torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *writer.constants]))
    widths = tuple(value.width for value in outputs)
    return RowProgram(torch.tensor(writer.instructions), constants, writer.num_temporaries, widths)


class _Writer:
    """A place is a slot and a column in it. `_locate` gives those of an operand as two arrays."""

    def __init__(self, places: dict[Value, tuple[int, int]]) -> None:
        self._places = places
        self.instructions: list[tuple[int, ...]] = []
        self.constants: list[np.ndarray] = []
        self.num_temporaries = 0

    def compute(self, value: Value) -> None:
        assert value.opcode is not None
        if value not in self._places:
            self._places[value] = (TEMPORARIES, self._reserve(value.width))
        slot, first = self._places[value]
        if value.opcode == Opcode.SUM:
            (source,) = value.sources
            (own, start), each = self._places[source], source.width // value.width
            for i in range(value.width):
                self._emit(Opcode.SUM, each, (slot, first + i), (own, start + i * each, 1))
            return
        located = [self._regular(*self._locate(operand)) for operand in value.operands]
        for start, length, steps in _stretches(located):
            pairs = zip(located, steps, strict=True)
            operands = [(own[start], columns[start], step) for (own, columns), step in pairs]
            self._emit(value.opcode, length, (slot, first + start), *operands)

    def _locate(self, operand: Operand) -> tuple[np.ndarray, np.ndarray]:
        numbers, sources = operand
        if not sources:
            step = int((numbers != numbers[0]).any())
            first = self._keep(numbers if step else numbers[:1])
            return np.full(len(numbers), CONSTANTS), first + step * np.arange(len(numbers))
        starts = np.array([source.start for source in sources])
        index = starts.searchsorted(numbers, "right") - 1
        slots, firsts = np.array([self._places[source] for source in sources])[index].T
        return slots, firsts + numbers - starts[index]

    def _regular(self, slots: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = len(slots)
        if len([*_stretches([(slots, columns)])]) <= 1 + count // _LEAST_STRETCH:
            return slots, columns
        wanted = np.zeros(count)
        for slot in np.unique(slots):  # all into the temporaries, since a gather reads one slot
            own = columns[slots == slot]
            length = own.max() + 1 - own.min()
            copy = self._reserve(length)
            self._emit(Opcode.COPY, length, (TEMPORARIES, copy), (slot, own.min(), 1))
            wanted[slots == slot] = copy + own - own.min()
        first, order = self._reserve(count), (CONSTANTS, self._keep(wanted), 1)
        self._emit(Opcode.GATHER, count, (TEMPORARIES, first), (TEMPORARIES, 0, 1), order)
        return np.full(count, TEMPORARIES), first + np.arange(count)

    def _emit(
        self, opcode: Opcode, length: int, out: tuple[int, int], *operands: tuple[int, int, int]
    ) -> None:
        words = (opcode, length, *out, 1, *operands[0], *operands[-1])
        self.instructions.append(tuple(map(int, words)))

    def _reserve(self, count: int) -> int:
        self.num_temporaries += int(count)
        return self.num_temporaries - int(count)

    def _keep(self, numbers: np.ndarray) -> int:
        self.constants.append(numbers.astype(np.float32))
        return sum(map(len, self.constants[:-1]))


def _stretches(
    operands: Sequence[tuple[np.ndarray, np.ndarray]],
) -> Iterator[tuple[int, int, list[int]]]:
    """Cuts them where any stops going on in steps of 0 or 1: the start, length, and steps."""
    steps, changes = [], []
    for slots, columns in operands:
        own = np.append(np.where(np.diff(slots) == 0, np.diff(columns), -1), -1)
        steps.append(np.where((own == 0) | (own == 1), own, -1))
        changes.append(np.flatnonzero(np.diff(steps[-1])) + 1)
    start = 0
    while start < len(steps[0]):
        last = min(
            start if own[start] < 0 else at[at.searchsorted(start, "right")]
            for own, at in zip(steps, changes, strict=True)
        )
        yield start, last + 1 - start, [max(0, own[start]) for own in steps]
        start = last + 1
