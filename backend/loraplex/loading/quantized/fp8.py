"""FP8 (e4m3), with a scale for each block of the matrix or one for all of it."""

from collections.abc import Iterable

import torch

from loraplex.kernels.layout import FP8, Code
from loraplex.layers.coded import Coded
from loraplex.loading.quantized.scheme import Parts, Scheme, in_groups

_DEFAULT_BLOCK = (128, 128)


class Fp8(Scheme):
    # Both multiply the weights, whatever the first one's name says.
    ENDINGS = (".weight_scale_inv", ".weight_scale")

    def read(self, parts: Parts, rows: int, columns: int) -> Coded:
        ending = next(own for own in self.ENDINGS if own in parts)
        block = self.options.get("weight_block_size") or _DEFAULT_BLOCK
        height, width = block if isinstance(block, list | tuple) and len(block) == 2 else (0, 0)
        scales = by_row(parts, parts.factors(ending), rows, [height])
        groups = in_groups(parts, columns, scales.shape[1], [width])
        return Coded(Code.FP8, fp8_codes(parts, rows, columns), scales, groups)


def fp8_codes(parts: Parts, rows: int, columns: int) -> torch.Tensor:
    codes = parts.take(".weight", [FP8], rows, columns).view(torch.uint8)
    if (codes & 127).max() == 127:  # which the kernels would take for a number
        raise parts.damaged(f"{parts.stem}.weight holds NaN")
    return codes


def by_row(
    parts: Parts, factors: torch.Tensor, rows: int, heights: Iterable[object]
) -> torch.Tensor:
    """[rows, groups], from one number, one for each row, or a grid of blocks."""
    if factors.ndim > 2 or not factors.numel():
        raise parts.damaged(f"{parts.stem} has scales of the shape {list(factors.shape)}")
    grid = factors if factors.ndim == 2 else factors.reshape(-1, 1)
    return grid[in_groups(parts, rows, len(grid), heights)]
