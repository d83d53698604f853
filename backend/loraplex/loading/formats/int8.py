"""int8 weights: each row of a matrix is whole numbers from -127 to 127, times its own scale."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from loraplex.kernels.cpu.integers import pack
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear
from loraplex.loading.formats.interface import WeightFormat
from loraplex.runtime.errors import InvalidArgumentError

# Rows that are widened to fp32 at a time.
_ROWS = 1024


class Int8Matrix(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor  # fp32, one for each row


class Int8(WeightFormat[Int8Matrix]):
    """A matrix is quantised before it is cut, so the number of ranks changes no weight."""

    def from_dense(self, weight: torch.Tensor, device: torch.device) -> Int8Matrix:
        weight = weight.to(device)
        scales = weight.abs().amax(1).float() / 127
        divisors = torch.where(scales > 0, scales, 1)[:, None]
        blocks = zip(weight.split(_ROWS), divisors.split(_ROWS), strict=True)
        values = torch.cat([(rows / by).round_().to(torch.int8) for rows, by in blocks])
        return Int8Matrix(values, scales)

    def cut(self, matrix: Int8Matrix, rows: slice, columns: slice) -> Int8Matrix:
        return Int8Matrix(matrix.values[rows, columns], matrix.scales[rows])

    def pack(self, slices: Sequence[Int8Matrix], kernels: Kernels) -> Linear:
        values, scales = (torch.cat(parts) for parts in zip(*slices, strict=True))
        widths = tuple(len(part.scales) for part in slices)
        return Linear(kernels.pack_base(values), None, values.shape[1], widths, 0, scales)

    def dequantize(self, matrix: Int8Matrix) -> torch.Tensor:
        return matrix.values * matrix.scales[:, None]


class W8a8(Int8):
    """The same weights, for the CPU kernels to multiply in whole numbers."""

    def pack(self, slices: Sequence[Int8Matrix], kernels: Kernels) -> Linear:
        if kernels.name != "cpu":
            raise InvalidArgumentError(
                f"quantize is w8a8, which the {kernels.name} kernels lack. Use --quantize int8"
            )
        paired = super().pack([own._replace(values=pack(own.values)) for own in slices], kernels)
        return replace(paired, in_features=slices[0].values.shape[1])
