"""The inner loop over quantised weights, and the layout that it reads.

A panel's codes are 32-bit words, one for each lane. A word holds the codes of both of the panel's
vectors for 4 inputs if they are nibbles, and for 2 if they are bytes. So a shift finds a vector.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch.nn import functional

from loraplex.kernels.coding import pack_codes
from loraplex.kernels.cpu import simd
from loraplex.kernels.cpu.microkernels import (
    CACHE_LINE,
    emit_cases,
    emit_least,
    emit_prefetch,
    emit_weights,
)
from loraplex.kernels.cpu.operands import Address, Floats
from loraplex.kernels.cpu.simd import I32, I64, LANES, VECTOR
from loraplex.kernels.layout import DTYPES, Code, Coding

PANEL = 2 * LANES
_BYTE = ir.IntType(8)
_INTS = ir.VectorType(I32, LANES)
# Two more cases besides the codes: nibbles whose weights are rounded, and that are their own value.
_ROUNDED, _WHOLE = len(Code), len(Code) + 1
# AVX2 has no quick lookup among 16 floats, so each of a float's four bytes is looked up apart.
_BY_BYTES = LANES == 8 and "+avx2" in simd.FEATURES
_LEAD = 4096
_OWN_VALUES = torch.arange(16.0)


class Codes(NamedTuple):
    """See Coding."""

    x: Floats  # with its columns in the codes' order
    depth: int
    case: int  # a Code, _ROUNDED or _WHOLE
    words: Address
    values: Floats
    group_size: int
    scales: Address  # [panels, groups, PANEL]
    offsets: Address
    dtype: int  # of both. It indexes DTYPES
    scaled_offsets: int
    splitter: float  # 2 to the power of the bits that rounding drops


def describe(x: torch.Tensor | None, words: torch.Tensor, coding: Coding | None) -> Codes:
    if coding is None:
        return Codes(None, 0, 0, None, None, 0, None, None, 0, 0, 0.0)
    values = _OWN_VALUES if coding.values is None else coding.values
    splitter = torch.finfo(coding.rounding).eps * 2**23 if coding.rounding else 0.0
    return Codes(
        *(x, coding.depth, _case(coding), words, values),
        *(coding.group_size, coding.scales, coding.offsets, DTYPES.index(coding.scales.dtype)),
        *(coding.scaled_offsets, splitter),
    )


def pack_words(codes: torch.Tensor, coding: Coding) -> torch.Tensor:
    """From [out, depth], with a byte for each weight."""
    inputs = 4 if coding.code == Code.NIBBLE else 2
    shaped = _in_panels(codes).reshape(-1, 2, LANES, codes.shape[1] // inputs, inputs)
    shaped = shaped.permute(0, 3, 2, 4, 1)
    if _BY_BYTES and _case(coding) in (Code.NIBBLE, _ROUNDED):
        # Joining the bytes transposes each four lanes with their four inputs, which this undoes.
        shaped = shaped.unflatten(2, (-1, 4)).transpose(3, 4)
    return pack_codes(shaped.flatten(1), coding.code)


def _case(coding: Coding) -> int:
    if coding.rounding:
        return _ROUNDED
    return _WHOLE if coding.code == Code.NIBBLE and coding.values is None else coding.code


def pack_scales(scales: torch.Tensor) -> torch.Tensor:
    return _in_panels(scales).transpose(1, 2)


def _in_panels(matrix: torch.Tensor) -> torch.Tensor:
    return functional.pad(matrix, (0, 0, 0, -len(matrix) % PANEL)).unflatten(0, (-1, PANEL))


def decoding_microkernel(max_rows: int) -> Any:
    """Decodes inputs [first, end) of one panel, as a call from kernels:

        microkernel(out, codes, panel, first, end, rows)

    With no rows, `out` becomes those [end - first, PANEL] weights in fp32. With up to `max_rows`,
    the weights never leave the registers: out[:rows, :PANEL] += x[:rows, first:end] @ weights.
    """

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        out, packed, panel, first, end, rows = values
        codes = Codes(*cgutils.unpack_tuple(builder, packed))
        for case in emit_cases(builder, codes.case, [*map(int, Code), _ROUNDED, _WHOLE]):
            for num_rows in emit_cases(builder, rows, list(range(max_rows + 1))):
                _emit(builder, case, num_rows, out, codes, panel, first, end)

    @intrinsic
    def microkernel(
        typing: Any, out: Any, codes: Any, panel: Any, first: Any, end: Any, rows: Any
    ) -> Any:
        return types.void(out, codes, *[types.int64] * 4), generate

    return microkernel


def _emit(
    builder: Any, case: int, num_rows: int, out: Any, codes: Any, panel: Any, first: Any, end: Any
) -> None:
    inputs, size = 2 if case in (Code.INT8, Code.FP8) else 4, codes.group_size
    splitter = simd.emit_splat(builder, builder.fptrunc(codes.splitter, simd.F32))
    table = _emit_table(builder, codes.values)
    # A lone row alternates between two sums, or each product would wait for the one before it.
    turns = 2 if num_rows == 1 and case != _ROUNDED else 1
    # Scaling a group's sum is cheaper than scaling each of its weights.
    scales_sums = num_rows > 0 and case != _ROUNDED
    # Nibbles with sums of their own need no shift. Each sum is divided by its nibble's place value.
    unshifted = 2 * turns if case == _WHOLE and num_rows else 1

    def num_groups(depth: Any) -> Any:
        return builder.udiv(builder.add(depth, builder.sub(size, I64(1))), size)

    def vector_at(index: Any) -> Any:
        return builder.gep(builder.bitcast(out, VECTOR.as_pointer()), [index])

    def x_at(row: int, k: Any) -> Any:
        return builder.gep(codes.x, [builder.add(builder.mul(codes.depth, I64(row)), k)])

    def weigh(values: Any, scale: Any, offset: Any) -> Any:
        if case != _ROUNDED:
            return simd.emit_fma(builder, values, scale, offset)
        weights = builder.fmul(values, scale)
        grown = simd.emit_fma(builder, weights, splitter, weights)
        return builder.fsub(grown, builder.fsub(grown, weights))  # Veltkamp's split rounds to even

    first_group = builder.mul(panel, num_groups(codes.depth))
    with cgutils.for_range(builder, num_groups(end), start=builder.udiv(first, size)) as group:
        affines = _emit_affines(builder, codes, builder.add(first_group, group.index))
        sums = [[_Sum(builder, VECTOR) for _ in range(2 * turns)] for _ in range(num_rows)]
        x_sums = [_Sum(builder, ir.VectorType(simd.F32, inputs)) for _ in range(num_rows)]
        low = builder.mul(group.index, size)
        high = emit_least(builder, builder.add(low, size), end)
        low = builder.select(builder.icmp_signed("<", low, first), first, low)
        with cgutils.for_range_slice(builder, low, high, I64(inputs)) as (start, _):
            turn = builder.add(builder.mul(panel, codes.depth), start)
            at = builder.add(codes.words, builder.mul(turn, I64(4 * LANES // inputs)))
            emit_prefetch(builder, [builder.add(at, I64(_LEAD)), I64(1)], I64(0), CACHE_LINE)
            words = builder.load(builder.inttoptr(at, _INTS.as_pointer()), align=4)
            for place, values in _emit_values(builder, case, words, table, unshifted):
                k, half = builder.add(start, I64(place // 2)), place % 2
                weights = values if scales_sums else weigh(values, *affines[half])
                if not num_rows:
                    index = builder.add(builder.mul(builder.sub(k, first), I64(2)), I64(half))
                    builder.store(weights, vector_at(index))
                for row, own in enumerate(sums):
                    factor = simd.emit_splat(builder, builder.load(x_at(row, k)))
                    own[place % len(own)].add_product(factor, weights)
            for row, own_x in enumerate(x_sums if scales_sums else ()):
                own_x.add_from(x_at(row, start))

        for row, own in enumerate(sums):
            parts = [
                builder.fmul(part.value(), VECTOR(16.0 ** -(i % unshifted)))
                for i, part in enumerate(own)
            ]
            for half, (scale, offset) in enumerate(affines):
                total = reduce(builder.fadd, parts[half::2])
                if scales_sums:
                    shift = builder.fmul(offset, simd.emit_splat(builder, x_sums[row].across()))
                    total = simd.emit_fma(builder, total, scale, shift)
                target = vector_at(I64(2 * row + half))
                builder.store(builder.fadd(builder.load(target), total), target)


class _Sum:
    """A vector that starts from zero where it is made."""

    def __init__(self, builder: Any, kind: Any) -> None:
        self._builder, self._cell = builder, cgutils.alloca_once_value(builder, kind(0))

    def value(self) -> Any:
        return self._builder.load(self._cell)

    def across(self) -> Any:
        builder, value = self._builder, self.value()
        lanes = (builder.extract_element(value, I32(i)) for i in range(value.type.count))
        return reduce(builder.fadd, lanes)

    def add_product(self, a: Any, b: Any) -> None:
        self._builder.store(simd.emit_fma(self._builder, a, b, self.value()), self._cell)

    def add_from(self, pointer: Any) -> None:
        more = self._builder.load(self._builder.bitcast(pointer, self._cell.type), align=4)
        self._builder.store(self._builder.fadd(self.value(), more), self._cell)


def _emit_affines(builder: Any, codes: Any, group: Any) -> list[tuple[Any, Any]]:
    """For each half of the panel, the scales, and the offsets to add after them."""
    cells = [[cgutils.alloca_once_value(builder, VECTOR(0)) for _ in range(2)] for _ in range(2)]
    is_scaled = builder.icmp_signed("!=", codes.scaled_offsets, I64(0))
    for index in emit_cases(builder, codes.dtype, list(range(len(DTYPES)))):
        for half, (scale, offset) in enumerate(cells):
            place = (DTYPES[index], group, I64(half * LANES))
            scales = emit_weights(builder, [codes.scales, I64(PANEL)], *place)
            builder.store(scales, scale)
            with builder.if_then(builder.icmp_signed("!=", codes.offsets, I64(0))):
                own = emit_weights(builder, [codes.offsets, I64(PANEL)], *place)
                builder.store(builder.select(is_scaled, builder.fmul(own, scales), own), offset)
    return [(builder.load(scale), builder.load(offset)) for scale, offset in cells]


def _emit_table(builder: Any, values: Any) -> Any:
    """The 16 values. By bytes, it is a table for each byte, in both halves of a vector."""
    if not _BY_BYTES:
        kind = ir.VectorType(simd.F32, 16)
        return builder.load(builder.bitcast(values, kind.as_pointer()), align=4)
    whole = builder.load(builder.bitcast(values, ir.VectorType(_BYTE, 64).as_pointer()), align=4)
    return [_shuffle(builder, whole, whole, [*range(byte, 64, 4)] * 2) for byte in range(4)]


def _emit_values(
    builder: Any, case: int, words: Any, table: Any, unshifted: int
) -> Iterator[tuple[int, Any]]:
    """Each place in the words, with its vector of values."""
    if _BY_BYTES and case in (Code.NIBBLE, _ROUNDED):
        for half in range(2):
            nibbles = builder.and_(builder.lshr(words, _INTS(4 * half)), _INTS(0x0F0F0F0F))
            yield from zip(range(half, 8, 2), _look_up_bytes(builder, nibbles, table), strict=True)
        return
    bits = 8 if case in (Code.INT8, Code.FP8) else 4
    for place in range(32 // bits):
        shifted = builder.lshr(words, _INTS((place - place % unshifted) * bits))
        if case == _WHOLE:
            nibble = builder.and_(shifted, _INTS(15 << 4 * (place % unshifted)))
            yield place, builder.sitofp(nibble, VECTOR)
        else:
            yield place, _emit_lowest(builder, case, shifted, table)


def _emit_lowest(builder: Any, case: int, words: Any, table: Any) -> Any:
    """The value of the code in the low bits of each lane."""
    if case == Code.FP8:
        return simd.emit_fp8(builder, words)
    if case == Code.INT8:
        return builder.sitofp(builder.ashr(builder.shl(words, _INTS(24)), _INTS(24)), VECTOR)
    if LANES == 16:
        return simd.emit_call(builder, "llvm.x86.avx512.permvar.sf.512", VECTOR, table, words)
    result, indices = VECTOR(0), builder.and_(words, _INTS(15))
    for lane in map(I32, range(LANES)):
        value = builder.extract_element(table, builder.extract_element(indices, lane))
        result = builder.insert_element(result, value, lane)
    return result


def _look_up_bytes(builder: Any, nibbles: Any, tables: list[Any]) -> list[Any]:
    indices = builder.bitcast(nibbles, tables[0].type)
    found = [
        simd.emit_call(builder, "llvm.x86.avx2.pshuf.b", own.type, own, indices) for own in tables
    ]
    lows, highs = (_interleave(builder, found[i], found[i + 1], 1) for i in (0, 2))
    pairs = zip(lows, highs, strict=True)
    return [
        builder.bitcast(x, VECTOR)
        for pair in pairs
        for x in _interleave(builder, pair[0], pair[1], 2)
    ]


def _interleave(builder: Any, a: Any, b: Any, size: int) -> list[Any]:
    """AVX2's two unpacking instructions, for elements of that many bytes."""
    kind, count = ir.VectorType(ir.IntType(8 * size), 32 // size), 32 // size
    a, b, each = builder.bitcast(a, kind), builder.bitcast(b, kind), count // 4
    orders = (
        [
            at + i + source
            for at in (first, first + 2 * each)
            for i in range(each)
            for source in (0, count)
        ]
        for first in (0, each)
    )
    return [_shuffle(builder, a, b, order) for order in orders]


def _shuffle(builder: Any, a: Any, b: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(order))(order))
