"""The formats that a base model's matrices can be held in. Each has a module here, and kernels
that multiply by the `Linear` that it packs."""

import torch

from loraplex.loading.formats.dense import Dense
from loraplex.loading.formats.int8 import Int8
from loraplex.loading.formats.interface import AnyFormat

_QUANTIZED: dict[str, AnyFormat] = {"int8": Int8()}  # by the value of --quantize


def choose_format(quantize: str | None, rounding: torch.dtype | None) -> AnyFormat:
    return _QUANTIZED[quantize] if quantize else Dense(rounding)
