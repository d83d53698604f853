"""MXFP4, as gpt-oss has its experts: 4-bit floats, with a power of two for each 32 of them."""

import torch

from loraplex.kernels.layout import Code
from loraplex.layers.coded import Coded
from loraplex.loading.quantized.scheme import Parts, Scheme, unpack

_BLOCK, _BIAS, _NAN = 32, 127, 255
_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Mxfp4(Scheme):
    ENDINGS = ("_blocks", "_scales")
    NAME_ENDING = ""

    def read(self, parts: Parts, rows: int, columns: int) -> Coded:
        raise parts.damaged(f"{parts.stem} is MXFP4, and is no stack of experts")

    def read_expert(self, parts: Parts, expert: int, shape: tuple[int, int, int]) -> Coded:
        count, rows, columns = shape
        grid = (count, rows, -(-columns // _BLOCK))
        blocks = parts.take("_blocks", [torch.uint8], *grid, _BLOCK // 2)[expert]
        exponents = parts.take("_scales", [torch.uint8], *grid)[expert]
        if exponents.max() == _NAN:
            raise parts.damaged(f"{parts.stem}_scales holds NaN")
        codes, scales = (
            unpack(blocks.flatten(1), 4)[:, :columns],
            (exponents.float() - _BIAS).exp2(),
        )
        values = torch.tensor([*_SIZES, *(-size for size in _SIZES)])
        return Coded(Code.NIBBLE, codes, scales, torch.arange(columns) // _BLOCK, values=values)
