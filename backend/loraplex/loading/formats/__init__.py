"""The formats that a base model's matrices can be held in. Each has a module here, and kernels
that multiply by the `Linear` that it packs."""

import torch

from loraplex.loading.formats.dense import Dense
from loraplex.loading.formats.int8 import Int8, W8a8
from loraplex.loading.formats.interface import AnyFormat


def choose_format(quantize: str | None, rounding: torch.dtype | None) -> AnyFormat:
    """For the matrices that reach the loader as floating-point numbers."""
    if quantize == "w8a8":
        return W8a8()
    return Int8() if quantize == "int8" else Dense(rounding)
