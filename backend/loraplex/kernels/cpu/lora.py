"""Grouped LoRA. One job shrinks and expands one segment of rows."""

from typing import NamedTuple

from loraplex.kernels.cpu import prefetching
from loraplex.kernels.cpu.compiler import inlined, routine
from loraplex.kernels.cpu.microkernels import CACHE_LINE, dot_microkernel, product_microkernel
from loraplex.kernels.cpu.operands import Floats, Step
from loraplex.kernels.cpu.rowwise import clear
from loraplex.kernels.cpu.simd import (
    LANES,
    Pointer,
    address,
    float_from_bits,
    floats_at,
    load,
    scratch,
    store,
    table_at,
)
from loraplex.kernels.cpu.team import SIZE, parallel
from loraplex.kernels.layout import (
    AFFINE,
    CONSTANT,
    DTYPE,
    DTYPES,
    FIRST_BLOCK,
    HEADER_SIZE,
    NUM_BLOCKS,
    RANK,
    RANK_BLOCK,
    ROW_ALIGN,
    SCALE,
    SEGMENT_SIZE,
    TILES,
)

MAX_SEGMENT_ROWS = 48

_SHRINK_ROWS, _SHRINK_RANKS = (6, 4) if LANES == 16 else (2, 4)
_EXPAND_ROWS, _EXPAND_VECTORS = (6, 4) if LANES == 16 else (6, 2)
_EXPAND_COLUMNS = _EXPAND_VECTORS * LANES
_HIDDEN_SIZE = MAX_SEGMENT_ROWS * RANK_BLOCK
# Tiles lie in the order of their use, so prefetching runs straight on, this many bytes ahead.
_LEAD = 16384
_ITEMSIZES = tuple(dtype.itemsize for dtype in DTYPES)

_shrink_microkernel = dot_microkernel(_SHRINK_ROWS, _SHRINK_RANKS)
_expand_microkernel = product_microkernel(_EXPAND_ROWS, _EXPAND_VECTORS)
# A lone row needs more sums going at once, or each product would wait for the one before it.
_LONE_VECTORS = max(_EXPAND_VECTORS, min(8, 64 // LANES))
_lone_microkernel = product_microkernel(1, _LONE_VECTORS)


class Deltas(NamedTuple):
    """See Kernels.add_lora. A slice that is absent has no width."""

    y: Floats
    x: Floats
    depth: int
    first_target: int
    width_0: int
    width_1: int
    width_2: int


class Rescale(NamedTuple):
    """See Kernels.rescale."""

    out: Floats
    source: Floats
    stride: int
    first_target: int
    width_0: int
    width_1: int
    width_2: int


@inlined
def _ahead(wanted: Pointer, own: int, turn_bytes: int, turns: int) -> tuple[int, int]:
    """What a microkernel prefetches: the next job's tiles if they are listed, or else its own."""
    if address(wanted):
        return prefetching.take(wanted, turns * CACHE_LINE, turns)
    return own + _LEAD, turn_bytes


@inlined
def _shrink(
    hidden: Pointer,
    x: tuple[Pointer, int, Pointer],
    num_rows: int,
    tile: int,
    dtype: int,
    rank: int,
    columns: int,
    wanted: Pointer,
) -> None:
    """hidden += x @ tile.T"""
    stride, itemsize = -(-columns // ROW_ALIGN) * ROW_ALIGN, _ITEMSIZES[dtype]
    for r in range(0, rank, _SHRINK_RANKS):
        weights = tile + r * stride * itemsize
        ahead = _ahead(wanted, weights, _SHRINK_RANKS * LANES * itemsize, columns // LANES)
        for row in range(0, num_rows, _SHRINK_ROWS):
            _shrink_microkernel(
                (hidden + (row * RANK_BLOCK + r), RANK_BLOCK),
                (x[0], x[1], x[2] + row),
                (weights, stride, dtype),
                ahead,
                num_rows - row,
                columns,
                rank - r,
            )
            ahead = (0, 0)


@inlined
def _expand(
    y: tuple[Pointer, int, Pointer],
    hidden: Pointer,
    num_rows: int,
    tile: int,
    dtype: int,
    rank: int,
    columns: int,
    accumulate: bool,
    wanted: Pointer,
) -> None:
    """y (+)= hidden @ tile"""
    stride, itemsize = -(-columns // ROW_ALIGN) * ROW_ALIGN, _ITEMSIZES[dtype]
    span = _LONE_VECTORS * LANES if num_rows == 1 else _EXPAND_COLUMNS
    for column in range(0, columns, span):
        w, left = (tile + column * itemsize, stride, dtype), columns - column
        ahead = _ahead(wanted, tile + column * rank * itemsize, span * itemsize, rank)
        for row in range(0, num_rows, _EXPAND_ROWS):
            out, x = (y[0] + column, y[1], y[2] + row), (hidden + row * RANK_BLOCK, RANK_BLOCK)
            if num_rows == 1:
                _lone_microkernel(out, x, w, ahead, 1, rank, left, accumulate)
            else:
                _expand_microkernel(out, x, w, ahead, num_rows - row, rank, left, accumulate)
            ahead = (0, 0)


@inlined
def _count_parts(op: Deltas | Rescale) -> int:
    return 1 + (op.width_1 > 0) + (op.width_2 > 0)


@inlined
def _find_part(op: Deltas | Rescale, part: int) -> tuple[int, int]:
    """Its first column and its width."""
    offsets = (0, op.width_0, op.width_0 + op.width_1)
    return offsets[part], (op.width_0, op.width_1, op.width_2)[part]


@inlined
def _open_segment(
    step: Step, op: Deltas | Rescale, number: int
) -> tuple[Pointer, int, Pointer, int]:
    """Its rows and their number, its adapter's table, and its first target."""
    segment = step.segments + number * SEGMENT_SIZE
    target = op.first_target + segment[3] * _count_parts(op)
    return step.rows + segment[0], segment[1], table_at(segment[2]), target


@inlined
def count_jobs(threads: int, step: Step, op: Deltas) -> tuple[int, int]:
    """The number of jobs, and of slices in each."""
    # A segment's slices lie end to end in memory, so with enough work one job takes them all.
    parts = _count_parts(op) if step.num_segments >= 4 * threads else 1
    return step.num_segments * _count_parts(op) // parts, parts


@routine
def list_tiles(wanted: Pointer, job: int, parts: int, step: Step, op: Deltas) -> None:
    """Makes the list of what a job reads. A job past the last reads nothing."""
    segment, first_part = divmod(job * parts, _count_parts(op))
    prefetching.empty(wanted)
    if segment >= step.num_segments:
        return
    _, _, table, first_target = _open_segment(step, op, segment)
    for part in range(first_part, first_part + parts):
        header = (first_target + part) * HEADER_SIZE
        entry = table[header + FIRST_BLOCK]
        for _ in range(table[header + NUM_BLOCKS]):
            column_bytes = table[entry + RANK] * _ITEMSIZES[table[entry + DTYPE]]
            constant, entry = table[entry + CONSTANT], entry + TILES
            for is_b, width in enumerate((op.depth, _find_part(op, part)[1])):
                for column in range(0, width, step.tile_width):
                    if is_b or not constant:
                        length = column_bytes * min(step.tile_width, width - column)
                        prefetching.append(wanted, step.pool + table[entry], length)
                    entry += 1


@routine
def run_job(job: int, parts: int, step: Step, op: Deltas, overwrite: bool, wanted: Pointer) -> None:
    """With `overwrite`, the rows become their deltas. `wanted` is a list to prefetch, or null."""
    segment, first_part = divmod(job * parts, _count_parts(op))
    index, num_rows, table, first_target = _open_segment(step, op, segment)
    depth, tile_width = op.depth, step.tile_width
    hidden, stride = scratch(_HIDDEN_SIZE), op.width_0 + op.width_1 + op.width_2
    for part in range(first_part, first_part + parts * (num_rows > 0)):
        offset, width = _find_part(op, part)
        header = (first_target + part) * HEADER_SIZE
        block = table[header + FIRST_BLOCK]
        if overwrite and not table[header + NUM_BLOCKS]:
            for row in range(num_rows):
                clear(op.y + (index[row] * stride + offset), width)
        for number in range(table[header + NUM_BLOCKS]):
            rank, dtype, entry = table[block + RANK], table[block + DTYPE], block + TILES
            for i in range(num_rows * RANK_BLOCK):
                hidden[i] = table[block + CONSTANT]
            for column in range(0, depth, tile_width):
                source, columns = (op.x + column, depth, index), min(tile_width, depth - column)
                if not table[block + CONSTANT]:
                    _shrink(
                        hidden,
                        source,
                        num_rows,
                        step.pool + table[entry],
                        dtype,
                        rank,
                        columns,
                        wanted,
                    )
                entry += 1
            scale, adds = float_from_bits(table[block + SCALE]), number > 0 or not overwrite
            for i in range(num_rows * RANK_BLOCK):
                hidden[i] *= scale
            for column in range(0, width, tile_width):
                target, tile = (op.y + (offset + column), stride, index), step.pool + table[entry]
                columns = min(tile_width, width - column)
                _expand(target, hidden, num_rows, tile, dtype, rank, columns, adds, wanted)
                entry += 1
            block = entry


_run_jobs = parallel(run_job)


@inlined
def add_deltas(team: Pointer, step: Step, op: Deltas, overwrite: bool) -> None:
    num_jobs, parts = count_jobs(team[SIZE], step, op)
    _run_jobs(team, num_jobs, (parts, step, op, overwrite, table_at(0)))


@parallel
def _rescale_segment(task: int, step: Step, op: Rescale) -> None:
    segment, part = divmod(task, _count_parts(op))
    index, num_rows, table, first_target = _open_segment(step, op, segment)
    offset, width = _find_part(op, part)
    entry = table[(first_target + part) * HEADER_SIZE + AFFINE]
    for column in range(0, width if entry else 0, step.tile_width):
        columns = min(step.tile_width, width - column)
        gains = floats_at(step.pool + table[entry + column // step.tile_width])
        shifts = gains + -(-columns // ROW_ALIGN) * ROW_ALIGN
        for member in range(num_rows):
            at = index[member] * op.stride + offset + column
            for i in range(0, columns, LANES):
                scaled = load(op.source + (at + i), columns - i) * load(gains + i, LANES)
                store(op.out + (at + i), scaled + load(shifts + i, LANES), columns - i)


@inlined
def rescale(team: Pointer, step: Step, op: Rescale) -> None:
    _rescale_segment(team, step.num_segments * _count_parts(op), (step, op))
