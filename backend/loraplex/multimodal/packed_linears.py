"""Runs a tower's linear modules on the CPU kernels, with their weights as they are stored.

MKL, which torch would use, runs at half speed on some CPUs, and needs the weights in fp32.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from loraplex.kernels.cpu import program
from loraplex.kernels.cpu.backend import CpuKernels
from loraplex.kernels.cpu.operands import Step, to_words
from loraplex.loading.formats.interface import AnyFormat


class _OnTorchThreads(CpuKernels):
    """The encoder sets their number, by whether the engine is busy."""

    def run(self, words: np.ndarray, step: Step) -> None:
        program.run(words, np.array(to_words(step)), torch.get_num_threads())


class PackedLinears:
    def __init__(self, weight_format: AnyFormat) -> None:
        self._format, self._kernels = weight_format, _OnTorchThreads(1)

    def rewire(self, module: Any, weight: torch.Tensor) -> None:
        kernels = self._kernels
        packed = self._format.pack([self._format.from_dense(weight, kernels.device)], kernels)
        # NaN, so that code which used the weight directly could not pass unnoticed.
        module.weight.data = absent = torch.tensor(torch.nan).expand(weight.shape)

        def forward(x: torch.Tensor) -> torch.Tensor:
            if module.weight.data_ptr() != absent.data_ptr():  # an adapter has put its own there
                return nn.Linear.forward(module, x)
            bias = None if module.bias is None else module.bias.contiguous()
            rows = x.reshape(-1, x.shape[-1]).float().contiguous()
            return kernels.matmul(rows, replace(packed, bias=bias)).view(*x.shape[:-1], -1)

        module.forward = forward
