"""Copies an adapter's matrices into tiles, on the host, for every back end."""

from numba import types

from loraplex.kernels.cpu.compiler import kernel, routine
from loraplex.kernels.cpu.simd import Array, Pointer, pointer_to, start
from loraplex.kernels.layout import ROW_ALIGN

_halves_at, _words_at = pointer_to(types.uint16), pointer_to(types.uint32)
# A transposed source is read this many of its rows at a time, while they are in the L1 cache.
_BAND = 64


@routine
def _copy(out: Pointer, source: Pointer, cut: Pointer) -> bool:
    """Returns whether every value is finite."""
    row_step, column_step, rows, columns, exponent = cut[2], cut[3], cut[4], cut[5], cut[7]
    stride = -(-columns // ROW_ALIGN) * ROW_ALIGN
    if column_step == 1:
        for row in range(rows):
            for column in range(columns):
                out[row * stride + column] = source[row * row_step + column]
    else:
        for first in range(0, columns, _BAND):
            for row in range(rows):
                for column in range(first, min(first + _BAND, columns)):
                    out[row * stride + column] = source[row * row_step + column * column_step]
    bad = False
    for i in range(rows * stride):
        bad |= types.uint32(out[i] & exponent) == types.uint32(exponent)
    return not bad


@kernel
def cut_tiles(image: int, cuts: Array) -> int:
    """Fills a zeroed image. Returns the label of a tile that holds NaN or infinity, or else -1.

    A cut is: offset in the image, source address, the source's steps between rows and between
    columns, rows, columns, bytes in an element, the exponent's bits, and a label.
    """
    for i in range(len(cuts)):
        cut = start(cuts) + i * cuts.shape[1]
        if cut[6] == 2:
            finite = _copy(_halves_at(image + cut[0]), _halves_at(cut[1]), cut)
        else:
            finite = _copy(_words_at(image + cut[0]), _words_at(cut[1]), cut)
        if not finite:
            return cut[8]
    return -1
