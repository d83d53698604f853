"""The two inner loops that all CPU matrix work runs in, unrolled so that sums stay in registers.

Each output is summed in one fixed order, so a row's result never depends on the rows beside it.
Their arguments are tuples:

    rows     (pointer, stride), or (pointer, stride, index) for rows picked by an int64 list
    weights  (address, stride in elements, index into WEIGHT_DTYPES), widened to fp32 as read.
             For int8 there follow the columns' scales, and the first column's number
    ahead    (address, bytes for each turn of the loop) to prefetch, for weights that come next.
             A second pair may follow, for at most a cache line a turn
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from loraplex.kernels.cpu import integers, simd
from loraplex.kernels.cpu.simd import I32, I64, LANES, VECTOR
from loraplex.kernels.layout import DTYPES

_BYTE = ir.IntType(8)
CACHE_LINE = 64
_UNROLL = 4
_VECTORS = VECTOR.as_pointer()
# Two vectors' worth of elements, dealt out four at a time, and the order that undoes that.
_DEALT = [[i for i in range(2 * LANES) if i // 4 % 2 == half] for half in range(2)]
_PLACES = [[*_DEALT[0], *_DEALT[1]].index(i) for i in range(2 * LANES)]
_GATHERED = [_PLACES[:LANES], _PLACES[LANES:]]
# The last stands for pairs of int8, which multiply pairs of int16. See integers.py.
PAIRS = torch.int16
WEIGHT_DTYPES = (*DTYPES, torch.int8, PAIRS)
_COMMON = (torch.bfloat16, PAIRS)  # unrolled for more numbers of rows. Each case slows the compile


def product_microkernel(
    max_rows: int, vectors: int, dtypes: tuple[torch.dtype, ...] = DTYPES, *, panels: int = 0
) -> Any:
    """out[:rows, :width] (+)= x[:rows, :depth] @ w[:depth, :width], as a call from kernels:

        microkernel(out, x, w, ahead, rows, depth, width, accumulate)

    It does the first `max_rows` rows and `vectors * LANES` columns, and reads `w` that wide.
    With `panels`, `w` is that many packed panels of two vectors, of which it reads only those
    that `width` reaches. Their bf16 lies interleaved, so one instruction widens a vector.

    With one panel, `out` may end with (room, resumes, pauses), to do the depth in pieces. A call
    that pauses only leaves its sums in the room for the next, so pieces change no rounding.
    """

    def emit(builder: Any, dtype: torch.dtype, num_rows: int, values: list[Any]) -> None:
        out, x, w, ahead, _, depth, width, _ = values
        out, pieces = (out[:2], out[2:]) if panels else (out, [])
        sums = _zeros(builder, num_rows, vectors)
        if pieces:
            with builder.if_then(pieces[1]):
                for total, place in _in_room(builder, sums, pieces[0]):
                    builder.store(builder.load(place), total)
        x_rows = [_opaque(builder, row) for row in _row_pointers(builder, x, num_rows)]
        high_half = simd.emit_splat(builder, _opaque(builder, I32(-0x10000)))
        span = 2 if panels else vectors
        turn_bytes = span * LANES * dtype.itemsize
        last = builder.udiv(builder.sub(width, I64(1)), I64(span * LANES))
        offsets = [
            builder.mul(emit_least(builder, I64(i), last), builder.mul(depth, I64(turn_bytes)))
            for i in range(panels or 1)
        ]

        add_product = integers.emit_add_pairs if dtype == PAIRS else _add_product

        def add(turn: Any) -> None:
            w_row = []
            for offset in offsets:
                part = [builder.add(w[0], offset), w[1]]
                if dtype == PAIRS:
                    w_row += integers.emit_weight_pairs(builder, part[0], turn)
                elif panels and dtype == torch.bfloat16:
                    w_row += _load_pair(builder, part[0], turn, high_half)
                elif dtype == torch.bfloat16:
                    for j in range(0, span, 2):
                        w_row += _load_dealt(builder, part, turn, I64(j * LANES))
                else:
                    columns = (I64(j * LANES) for j in range(span))
                    w_row += [emit_weights(builder, part, dtype, turn, j) for j in columns]
            for row, row_sums in zip(x_rows, sums, strict=True):
                factor = simd.emit_splat(builder, builder.load(builder.gep(row, [turn])))
                for weights, total in zip(w_row, row_sums, strict=True):
                    add_product(builder, total, factor, weights)

        done = I64(0)
        if panels == 1 and (num_rows == max_rows or (num_rows % 2 == 0 and dtype in _COMMON)):
            done = builder.and_(depth, I64(-_UNROLL))
            with cgutils.for_range_slice(builder, I64(0), done, I64(_UNROLL)) as (turn, _):
                emit_prefetch(builder, ahead[:2], turn, turn_bytes, _UNROLL)
                emit_prefetch(builder, ahead[2:], turn, CACHE_LINE, _UNROLL)
                for i in range(_UNROLL):
                    add(builder.add(turn, I64(i)))
        with cgutils.for_range(builder, depth, start=done) as loop:
            if ahead[2:]:
                emit_prefetch(builder, ahead[2:], loop.index, 1)
            for offset in offsets:
                emit_prefetch(
                    builder, [builder.add(ahead[0], offset), ahead[1]], loop.index, turn_bytes
                )
            add(loop.index)

        with _unless_paused(builder, sums, pieces):
            is_dealt = dtype == torch.bfloat16 and not panels
            _emit_results(builder, dtype, sums, x_rows, [out, *values[1:]], is_dealt)

    generate = _for_each_case(emit, max_rows, dtypes)

    @intrinsic
    def microkernel(
        typing: Any,
        out: Any,
        x: Any,
        w: Any,
        ahead: Any,
        rows: Any,
        depth: Any,
        width: Any,
        accumulate: Any,
    ) -> Any:
        return types.void(out, x, w, ahead, *[types.int64] * 3, types.boolean), generate

    return microkernel


def _in_room(builder: Any, sums: list[list[Any]], room: Any) -> list[tuple[Any, Any]]:
    first = builder.bitcast(room, _VECTORS)
    return [(total, builder.gep(first, [I64(i)])) for i, total in enumerate(chain(*sums))]


@contextmanager
def _unless_paused(builder: Any, sums: list[list[Any]], pieces: list[Any]) -> Iterator[None]:
    if not pieces:
        yield
        return
    with builder.if_else(pieces[2]) as (pauses, ends):
        with pauses:
            for total, place in _in_room(builder, sums, pieces[0]):
                builder.store(builder.load(total), place)
        with ends:
            yield


def _emit_results(
    builder: Any,
    dtype: torch.dtype,
    sums: list[list[Any]],
    x_rows: list[Any],
    values: list[Any],
    is_dealt: bool,
) -> None:
    """Scales a product microkernel's sums, puts them in order, and writes them."""
    out, _, w, _, _, depth, width, accumulate = values
    for row, row_sums in zip(x_rows, sums, strict=True) if dtype == PAIRS else ():
        integers.emit_to_floats(builder, row_sums, builder.load(builder.gep(row, [depth])))
    for j in range(0 if dtype.is_floating_point else len(sums[0])):
        at = builder.gep(w[3], [builder.add(w[4], I64(j * LANES))])
        scales = simd.emit_load(builder, at, builder.sub(width, I64(j * LANES)))
        for row_sums in sums:
            builder.store(builder.fmul(builder.load(row_sums[j]), scales), row_sums[j])

    for row_sums in sums if is_dealt else ():
        for pair in zip(row_sums[::2], row_sums[1::2], strict=True):
            dealt = [builder.load(total) for total in pair]
            for total, own in zip(pair, _reorder(builder, dealt, _GATHERED), strict=True):
                builder.store(own, total)

    def write(width: Any) -> None:
        for row, row_sums in zip(_row_pointers(builder, out, len(sums)), sums, strict=True):
            for j, total in enumerate(row_sums):
                at = builder.gep(row, [I64(j * LANES)])
                count = builder.sub(width, I64(j * LANES))
                with builder.if_then(accumulate):
                    old = simd.emit_load(builder, at, count)
                    builder.store(builder.fadd(old, builder.load(total)), total)
                simd.emit_store(builder, at, builder.load(total), count)

    full = I64(len(sums[0]) * LANES)
    with builder.if_else(builder.icmp_signed(">=", width, full), True) as (whole, edge):
        with whole:
            write(full)
        with edge:
            write(width)


def dot_microkernel(max_rows: int, w_rows: int) -> Any:
    """out[:rows, :count] += x[:rows, :depth] @ w[:count, :depth].T, as a call from kernels:

        microkernel(out, x, w, ahead, rows, depth, count)

    It does the first `max_rows` rows of `x` and `w_rows` of `w`, whose rows must be padded with
    zeros to whole vectors. It writes `w_rows` columns even where `count` is less.
    """

    def emit(builder: Any, dtype: torch.dtype, num_rows: int, values: list[Any]) -> None:
        out, x, w, ahead, _, depth, count = values
        sums = _zeros(builder, num_rows, w_rows)
        x_rows = _row_pointers(builder, x, num_rows)
        last = builder.sub(count, I64(1))
        picked = [emit_least(builder, I64(j), last) for j in range(w_rows)]

        def add(column: Any, lanes: Any) -> None:
            w_parts = [emit_weights(builder, w, dtype, j, column) for j in picked]
            for row, row_sums in zip(x_rows, sums, strict=True):
                part = simd.emit_load(builder, builder.gep(row, [column]), lanes)
                for weights, total in zip(w_parts, row_sums, strict=True):
                    _add_product(builder, total, part, weights)

        def add_two(column: Any) -> None:
            x_parts = []
            for row in x_rows:
                places = (builder.gep(row, [builder.add(column, I64(i))]) for i in (0, LANES))
                loaded = [builder.load(builder.bitcast(at, _VECTORS), align=4) for at in places]
                x_parts.append(_reorder(builder, loaded, _DEALT))
            for j, w_row in enumerate(picked):
                for half, weights in enumerate(_load_dealt(builder, w, w_row, column)):
                    for parts, row_sums in zip(x_parts, sums, strict=True):
                        _add_product(builder, row_sums[j], parts[half], weights)

        rest, done = builder.urem(depth, I64(LANES)), I64(0)
        if dtype == torch.bfloat16:
            done = builder.and_(builder.udiv(depth, I64(LANES)), I64(-2))
            with cgutils.for_range_slice(builder, I64(0), done, I64(2)) as (turn, _):
                emit_prefetch(builder, ahead, turn, w_rows * LANES * dtype.itemsize, 2)
                add_two(builder.mul(turn, I64(LANES)))
        with cgutils.for_range(builder, builder.udiv(depth, I64(LANES)), start=done) as loop:
            emit_prefetch(builder, ahead, loop.index, w_rows * LANES * dtype.itemsize)
            add(builder.mul(loop.index, I64(LANES)), I64(LANES))
        with builder.if_then(builder.icmp_signed(">", rest, I64(0))):
            add(builder.sub(depth, rest), rest)
        for row, row_sums in zip(_row_pointers(builder, out, num_rows), sums, strict=True):
            for j, total in enumerate(row_sums):
                at = builder.gep(row, [I64(j)])
                dot = simd.emit_sum(builder, builder.load(total))
                builder.store(builder.fadd(builder.load(at), dot), at)

    generate = _for_each_case(emit, max_rows, DTYPES)

    @intrinsic
    def microkernel(
        typing: Any, out: Any, x: Any, w: Any, ahead: Any, rows: Any, depth: Any, count: Any
    ) -> Any:
        return types.void(out, x, w, ahead, *[types.int64] * 3), generate

    return microkernel


def _for_each_case(
    emit: Callable[..., None], max_rows: int, dtypes: tuple[torch.dtype, ...]
) -> Callable[..., None]:
    """Emits a copy of a microkernel for each dtype and number of rows, and a jump to each."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        values = [
            cgutils.unpack_tuple(builder, value) if isinstance(kind, types.BaseTuple) else value
            for kind, value in zip(signature.args, values, strict=True)
        ]
        codes = [WEIGHT_DTYPES.index(dtype) for dtype in dtypes]
        for code in emit_cases(builder, values[2][2], codes):
            for num_rows in emit_cases(builder, values[4], list(range(1, max_rows + 1))):
                emit(builder, WEIGHT_DTYPES[code], num_rows, values)

    return generate


def emit_cases(builder: Any, value: Any, cases: list[int]) -> Iterator[int]:
    """Yields each case with the builder inside its branch. The last takes all other values."""
    blocks = [builder.append_basic_block() for _ in cases]
    end = builder.append_basic_block()
    switch = builder.switch(value, blocks[-1])
    for case, block in zip(cases, blocks, strict=True):
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        yield case
        builder.branch(end)
    builder.position_at_end(end)


def emit_least(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_unsigned("<", a, b), a, b)


def _zeros(builder: Any, rows: int, columns: int) -> list[list[Any]]:
    return [
        [cgutils.alloca_once_value(builder, VECTOR(0)) for _ in range(columns)] for _ in range(rows)
    ]


def _add_product(builder: Any, total: Any, a: Any, b: Any) -> None:
    builder.store(simd.emit_fma(builder, a, b, builder.load(total)), total)


def _row_pointers(builder: Any, rows: list[Any], count: int) -> list[Any]:
    pointer, stride, *index = rows
    numbers = [I64(i) for i in range(count)]
    if index:
        numbers = [builder.load(builder.gep(index[0], [i])) for i in numbers]
    return [builder.gep(pointer, [builder.mul(number, stride)]) for number in numbers]


def _opaque(builder: Any, value: Any) -> Any:
    """Keeps it in a register. LLVM would work it out afresh on every turn of the loop, on the
    ports that the products need."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)


def _load_pair(builder: Any, address: Any, row: Any, high_half: Any) -> list[Any]:
    ints = ir.VectorType(I32, LANES)
    words = builder.load(builder.gep(builder.inttoptr(address, ints.as_pointer()), [row]), align=2)
    halves = builder.shl(words, ints(16)), builder.and_(words, high_half)
    return [builder.bitcast(half, VECTOR) for half in halves]


def _load_dealt(builder: Any, w: list[Any], row: Any, column: Any) -> list[Any]:
    """Two vectors of bf16, in the order that takes one instruction to widen each."""
    shorts = ir.VectorType(ir.IntType(16), 2 * LANES)
    first = builder.inttoptr(w[0], shorts.element.as_pointer())
    pointer = builder.gep(first, [builder.add(builder.mul(row, w[1]), column)])
    raw = builder.load(builder.bitcast(pointer, shorts.as_pointer()), align=2)
    orders = ([at for i in own for at in (i, 2 * LANES + i)] for own in _DEALT)
    masks = (ir.VectorType(I32, 2 * LANES)(order) for order in orders)
    return [builder.bitcast(builder.shuffle_vector(shorts(0), raw, x), VECTOR) for x in masks]


def _reorder(builder: Any, pair: list[Any], orders: list[list[int]]) -> list[Any]:
    return [builder.shuffle_vector(*pair, ir.VectorType(I32, LANES)(order)) for order in orders]


def emit_weights(builder: Any, w: list[Any], dtype: torch.dtype, row: Any, column: Any) -> Any:
    address, stride = w[:2]
    bits = ir.IntType(8 * dtype.itemsize)
    first = builder.inttoptr(address, bits.as_pointer())
    pointer = builder.gep(first, [builder.add(builder.mul(row, stride), column)])
    raw_type = ir.VectorType(bits, LANES)
    raw = builder.load(builder.bitcast(pointer, raw_type.as_pointer()), align=dtype.itemsize)
    if dtype == torch.float32:
        return builder.bitcast(raw, VECTOR)
    ints = ir.VectorType(I32, LANES)
    if dtype == torch.int8:
        return builder.sitofp(builder.sext(raw, ints), VECTOR)
    if dtype == torch.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(raw, ints), ints(16)), VECTOR)
    if "+f16c" in simd.FEATURES:
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), VECTOR)
    # Move the fields to fp32's places and multiply the exponent's bias away. Weights are finite.
    fields = builder.and_(builder.shl(builder.sext(raw, ints), ints(13)), ints(-0x70002000))
    return builder.fmul(builder.bitcast(fields, VECTOR), VECTOR(2.0**112))


def emit_prefetch(
    builder: Any, ahead: list[Any], turn: Any, most_bytes: int, turns: int = 1
) -> None:
    """For that many turns of up to `most_bytes`. Prefetching a line twice costs a tenth."""
    address, step = ahead
    first = builder.inttoptr(builder.add(address, builder.mul(turn, step)), _BYTE.as_pointer())
    with ExitStack() as conditions:
        for line in range(0, turns * most_bytes, CACHE_LINE):
            reached = builder.icmp_signed(">", step, I64(line // turns))
            conditions.enter_context(builder.if_then(reached))
            pointer, read, into_l2, data = builder.gep(first, [I64(line)]), I32(0), I32(2), I32(1)
            simd.emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, into_l2, data)
