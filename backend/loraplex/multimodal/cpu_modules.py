"""Runs a tower's linear modules and activations on the CPU kernels.

MKL, which torch would use, runs at half speed on some CPUs, and needs the weights in fp32.
Torch's tanh form of GELU takes a ninth of a tower's time.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers import activations

from loraplex.kernels.cpu import program
from loraplex.kernels.cpu.backend import CpuKernels
from loraplex.kernels.cpu.operands import Step, to_words
from loraplex.kernels.layout import GELU, Activation
from loraplex.loading.formats.interface import AnyFormat

_ACTIVATIONS = {
    activations.GELUTanh: GELU._replace(gated=False),
    activations.QuickGELUActivation: Activation(1.702, 0.0, gated=False),
}


class _OnTorchThreads(CpuKernels):
    """The encoder sets their number, by whether the engine is busy."""

    def run(self, words: np.ndarray, step: Step) -> None:
        program.run(words, np.array(to_words(step)), torch.get_num_threads())


class CpuModules:
    def __init__(self, weight_format: AnyFormat) -> None:
        self._format, self._kernels = weight_format, _OnTorchThreads(1)

    def rewire_others(self, model: nn.Module) -> None:
        for module in model.modules():
            if activation := _ACTIVATIONS.get(type(module)):
                module.forward = partial(self._activate, activation)
            elif isinstance(module, transformers.GradientCheckpointingLayer):
                module.register_forward_pre_hook(_by_rows)

    def rewire_linear(self, module: Any, weight: torch.Tensor) -> None:
        kernels = self._kernels
        packed = self._format.pack([self._format.from_dense(weight, kernels.device)], kernels)
        # NaN, so that code which used the weight directly could not pass unnoticed.
        module.weight.data = absent = torch.tensor(torch.nan).expand(weight.shape)

        def forward(x: torch.Tensor) -> torch.Tensor:
            if module.weight.data_ptr() != absent.data_ptr():  # an adapter has put its own there
                return nn.Linear.forward(module, x)
            bias = None if module.bias is None else module.bias.contiguous()
            return kernels.matmul(_rows(x), replace(packed, bias=bias)).view(*x.shape[:-1], -1)

        module.forward = forward

    def _activate(self, activation: Activation, x: torch.Tensor) -> torch.Tensor:
        return self._kernels.activate(_rows(x), activation).view(x.shape)


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1]).float().contiguous()


def _by_rows(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Patches leave their convolution transposed. The residual would stay so through every layer,
    and each norm would copy it."""
    return (*(x.contiguous() for x in inputs[:1]), *inputs[1:])
