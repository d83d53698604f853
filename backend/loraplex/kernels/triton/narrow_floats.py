"""Conversions in integer operations. e4m3 is held as bytes: cards before Ada have no such type."""

import torch
import triton
import triton.language as tl

from loraplex.kernels import layout

_MAX = tl.constexpr(layout.FP8_MAX)


def as_bytes(kv: torch.Tensor) -> torch.Tensor:
    """A cache of any other dtype is left as it is."""
    return kv.view(torch.uint8) if kv.dtype == layout.FP8 else kv


@triton.jit
def round_to(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From fp32, to the nearest. The interpreter's own cast to bf16 would truncate."""
    if dtype == tl.bfloat16:
        bits = values.to(tl.int32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -65536).to(tl.float32, bitcast=True)
        values = tl.where(values != values, values, nearest)
    return values.to(dtype)


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """To fp16, whose exponent is one bit wider and has a bias that is greater by 8."""
    wide = codes.to(tl.uint16)
    bits = tl.where((wide & 0x7F) == 0x7F, 0x7E00, ((wide & 0x7F) << 7) | ((wide & 0x80) << 8))
    return bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """Rounds to the nearest, and a tie to even. Values out of range saturate."""
    values = values.to(tl.float32)
    size = tl.minimum(tl.abs(values), _MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # At 2 ** 14, fp32's last place is the step between e4m3's subnormals.
    tiny = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    codes = tl.where(size < 0.015625, tiny, normal) | tl.where(values < 0, 0x80, 0)
    return tl.where(values != values, 0x7F, codes).to(tl.uint8)
