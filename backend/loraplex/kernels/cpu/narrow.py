"""Keys and values in fewer bytes than fp32's: 2 for bf16, and 1 for fp8."""

import numpy as np
from numba import types

from loraplex.kernels.cpu.compiler import inlined, routine
from loraplex.kernels.cpu.simd import (
    LANES,
    Pointer,
    bits_of,
    floats_at,
    load_bf16,
    load_fp8,
    pointer_to,
    store,
)
from loraplex.kernels.layout import FP8_MAX

_bytes_at, _halves_at = pointer_to(types.uint8), pointer_to(types.uint16)


@inlined
def _without_low_bits(bits: int, count: int) -> int:
    """Rounds to the nearest, and a tie to even."""
    return (bits + (1 << count - 1) - 1 + (bits >> count & 1)) >> count


@inlined
def _to_fp8(value: float) -> int:
    size = np.float32(min(abs(value), FP8_MAX))
    code = _without_low_bits(bits_of(size), 20) - (120 << 3)
    if size < 2.0**-6:
        code = int(np.rint(size * 512))
    return 0x7F if np.isnan(value) else code | bits_of(value) >> 24 & 0x80


@routine
def write(address: int, itemsize: int, step: int, source: Pointer, count: int) -> None:
    """Writes the numbers `step` elements apart."""
    if itemsize == 4:
        for i in range(count):
            floats_at(address)[i * step] = source[i]
    elif itemsize == 2:
        for i in range(count):
            _halves_at(address)[i * step] = _without_low_bits(bits_of(source[i]), 16)
    else:
        for i in range(count):
            _bytes_at(address)[i * step] = _to_fp8(source[i])


@inlined
def read(address: int, itemsize: int, count: int, room: Pointer) -> Pointer:
    """The numbers in fp32: where they are, or else in `room`. `count` is whole vectors."""
    for i in range(0, 0 if itemsize == 4 else count, LANES):
        values = load_bf16(address + 2 * i) if itemsize == 2 else load_fp8(address + i)
        store(room + i, values, LANES)
    return floats_at(address) if itemsize == 4 else room
