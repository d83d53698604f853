"""Floating-point matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear
from loraplex.loading.formats.interface import WeightFormat


@dataclass(frozen=True)
class Dense(WeightFormat[torch.Tensor]):
    rounding: torch.dtype | None = None  # to cast to. Without it, weights stay as they are stored

    def from_dense(self, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        return weight  # rounded later, when only this rank's part is left

    def cut(self, matrix: torch.Tensor, rows: slice, columns: slice) -> torch.Tensor:
        return matrix[rows, columns]

    def pack(self, slices: Sequence[torch.Tensor], kernels: Kernels) -> Linear:
        joined = (
            slices[0] if len(slices) == 1 else torch.cat([x.to(kernels.device) for x in slices])
        )
        packed = kernels.pack_base(self._round(joined))
        return Linear(packed, None, joined.shape[1], tuple(map(len, slices)), 0)

    def dequantize(self, matrix: torch.Tensor) -> torch.Tensor:
        return self._round(matrix).float()

    def _round(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.to(self.rounding or matrix.dtype)
