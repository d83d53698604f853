"""The CPU back end's calls, written down as a program instead of being run."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, resolve_name

from loraplex.kernels.cpu import program
from loraplex.kernels.cpu.backend import CpuKernels
from loraplex.kernels.cpu.operands import Step


class _OnlyKernels(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError(
            f"{resolve_name(func) or func} was called in a step that is being recorded, and the "
            "replays would leave it out. Use a kernel, compute it in the model's token_inputs, or "
            "have can_replay return False"
        )


def _recordable(operation: Callable[..., Any]) -> Any:
    """A kernel may look at its own operands."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return operation(*arguments, **keywords)

    return call


class Recorder(CpuKernels):
    """A program holds the addresses of this recorder's buffers, and suits any step with no more
    rows than it was recorded with. A buffer is reused once nothing refers to its tensor."""

    project = _recordable(CpuKernels.project)
    add_lora = _recordable(CpuKernels.add_lora)
    rescale = _recordable(CpuKernels.rescale)
    add_norm = _recordable(CpuKernels.add_norm)
    activate = _recordable(CpuKernels.activate)
    rotate_and_store = _recordable(CpuKernels.rotate_and_store)
    attention = _recordable(CpuKernels.attention)
    map_rows = _recordable(CpuKernels.map_rows)

    def __init__(self) -> None:
        super().__init__(1)
        self._words: list[int] = []
        self._kept: list[object] = []
        self._free: defaultdict[int, list[torch.Tensor]] = defaultdict(list)  # by size

    def record(self, run: Callable[[], torch.Tensor]) -> tuple[np.ndarray, torch.Tensor]:
        """Returns the program of the kernel calls in `run`, and the tensor that it will fill.

        Raises if `run` uses torch in any other way.
        """
        self._words.clear()
        with _OnlyKernels():
            result = run()
        return np.array(self._words), result

    def _new(self, *shape: int) -> torch.Tensor:
        size = math.prod(shape)
        if not (free := self._free[size]):
            free.append(self._arena.take(4 * size).view(torch.float32))
        tensor = (buffer := free.pop()).view(shape)
        weakref.finalize(tensor, free.append, buffer)
        return tensor

    def _keep(self, *operands: object) -> None:
        self._kept += operands

    def _launch(self, operation: Any, step: Step, *more: Any) -> None:
        self._words += program.encode(operation, *more)
