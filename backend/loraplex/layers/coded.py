"""A quantised matrix in the one form that every format is converted to, before it is packed."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from loraplex.kernels.coding import pack_codes, unpack_codes
from loraplex.kernels.layout import FP8, Code

# Rows that are widened at a time.
_ROWS = 512


@dataclass(frozen=True)
class Coded:
    """weight = value * scale + offset. See `Coding`, which describes it once it is packed."""

    code: Code
    codes: torch.Tensor  # [out, in] uint8, one for each weight
    scales: torch.Tensor  # [out, groups]
    groups: torch.Tensor  # [in] int64: the group of each column
    offsets: torch.Tensor | None = None
    scaled_offsets: bool = False
    values: torch.Tensor | None = None
    rounding: torch.dtype | None = None

    def __getitem__(self, index: tuple[slice | torch.Tensor, slice]) -> Self:
        rows, columns = index
        return replace(
            self,
            codes=self.codes[rows, columns],
            scales=self.scales[rows],
            groups=self.groups[columns],
            offsets=None if self.offsets is None else self.offsets[rows],
        )

    def to(self, device: torch.device, *, copy: bool = False) -> Self:
        tensors: dict[str, Any] = {
            k: x.to(device, copy=copy) for k, x in vars(self).items() if torch.is_tensor(x)
        }
        return replace(self, **tensors)

    def dense(self) -> torch.Tensor:
        """In fp32."""
        weights = torch.empty(self.codes.shape, device=self.codes.device)
        for start in range(0, len(weights), _ROWS):
            rows = slice(start, start + _ROWS)
            weights[rows] = self[rows, :]._widen()
        return weights

    def _widen(self) -> torch.Tensor:
        def spread(each: torch.Tensor) -> torch.Tensor:
            return each.float().gather(1, self.groups.expand(len(each), -1))

        if self.code != Code.NIBBLE:
            weights = self.codes.view(FP8 if self.code == Code.FP8 else torch.int8).float()
        else:
            weights = (
                self.codes.float() if self.values is None else self.values.take(self.codes.long())
            )
        if self.offsets is not None and self.scaled_offsets:
            weights += spread(self.offsets)
        weights *= spread(self.scales)
        if self.offsets is not None and not self.scaled_offsets:
            weights += spread(self.offsets)
        return weights.to(self.rounding or torch.float32)


class CodedTable:
    """A quantised embedding. It stays packed, and only the rows that are looked up are widened."""

    def __init__(self, matrix: Coded, device: torch.device) -> None:
        codes = torch.nn.functional.pad(matrix.codes, (0, len(matrix.groups) % 2))
        self._packed = replace(matrix, codes=pack_codes(codes, matrix.code)).to(device, copy=True)
        self.nbytes = sum(x.nbytes for x in vars(self._packed).values() if torch.is_tensor(x))

    def look_up(self, token_ids: torch.Tensor) -> torch.Tensor:
        rows = self._packed[token_ids, :]
        codes = unpack_codes(rows.codes, rows.code)[:, : len(rows.groups)]
        return replace(rows, codes=codes).dense()


Matrix = torch.Tensor | Coded  # [out, in]


def dense(matrix: Matrix) -> torch.Tensor:
    return matrix.dense() if isinstance(matrix, Coded) else matrix
