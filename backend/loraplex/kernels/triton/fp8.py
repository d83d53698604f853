"""e4m3 numbers as bytes, in integer operations, since cards before Ada have no such type."""

import torch
import triton
import triton.language as tl

from loraplex.kernels import layout

_MAX = tl.constexpr(layout.FP8_MAX)


def as_bytes(kv: torch.Tensor) -> torch.Tensor:
    """A cache of any other dtype is left as it is."""
    return kv.view(torch.uint8) if kv.dtype == layout.FP8 else kv


@triton.jit
def widen(codes: tl.tensor) -> tl.tensor:
    """To fp32."""
    size = codes.to(tl.int32) & 0x7F
    normal = ((size << 20) + (120 << 23)).to(tl.float32, bitcast=True)
    value = tl.where(size < 8, size.to(tl.float32) / 512, normal)
    return tl.where(size == 0x7F, float("nan"), tl.where(codes >= 0x80, -value, value))


@triton.jit
def narrow(values: tl.tensor) -> tl.tensor:
    """Rounds to the nearest, and a tie to even. Values out of range saturate."""
    values = values.to(tl.float32)
    size = tl.minimum(tl.abs(values), _MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # At 2 ** 14, fp32's last place is the step between e4m3's subnormals.
    tiny = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    codes = tl.where(size < 0.015625, tiny, normal) | tl.where(values < 0, 0x80, 0)
    return tl.where(values != values, 0x7F, codes).to(tl.uint8)
