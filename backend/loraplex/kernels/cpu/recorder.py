"""The CPU back end's calls, written down as a program instead of being run."""

import math
import weakref
from collections import defaultdict
from typing import Any

import torch

from loraplex.kernels.cpu import program
from loraplex.kernels.cpu.backend import CpuKernels
from loraplex.kernels.cpu.operands import Step


class Recorder(CpuKernels):
    """A program holds the addresses of this recorder's buffers, and suits any step with no more
    rows than it was recorded with. A buffer is reused once nothing refers to its tensor."""

    def __init__(self) -> None:
        super().__init__(1)
        self.words: list[int] = []
        self._all: list[torch.Tensor] = []
        self._free: defaultdict[int, list[torch.Tensor]] = defaultdict(list)  # by size

    def _new(self, *shape: int) -> torch.Tensor:
        size = math.prod(shape)
        if not (free := self._free[size]):
            self._all.append(self._arena.take(4 * size).view(torch.float32))
            free.append(self._all[-1])
        tensor = (buffer := free.pop()).view(shape)
        weakref.finalize(tensor, free.append, buffer)
        return tensor

    def _launch(self, operation: Any, step: Step) -> None:
        self.words += program.encode(operation)
