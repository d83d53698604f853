"""Grouped LoRA. One task shrinks and expands one chunk of rows."""

from loraplex.kernels.cpu.compiler import kernel, parallel, routine
from loraplex.kernels.cpu.simd import (
    LANES,
    Array,
    Pointer,
    float_from_bits,
    floats_at,
    load,
    scratch,
    start,
    store,
    table_at,
)
from loraplex.kernels.cpu.tiles import dot_tile, product_tile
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
    TILES,
)

MAX_CHUNK_ROWS = 48

_SHRINK_ROWS, _SHRINK_RANKS = (6, 4) if LANES == 16 else (2, 4)
_EXPAND_ROWS, _EXPAND_VECTORS = (6, 4) if LANES == 16 else (6, 2)
_EXPAND_COLUMNS = _EXPAND_VECTORS * LANES
_HIDDEN_SIZE = MAX_CHUNK_ROWS * RANK_BLOCK
# Tiles lie in the order of their use, so prefetching runs straight on, this many bytes ahead.
_LEAD = 16384
_ITEMSIZES = tuple(dtype.itemsize for dtype in DTYPES)

_shrink_tile = dot_tile(_SHRINK_ROWS, _SHRINK_RANKS)
_expand_tile = product_tile(_EXPAND_ROWS, _EXPAND_VECTORS)


@routine
def _shrink(
    hidden: Pointer,
    x: tuple[Pointer, int, Pointer],
    num_rows: int,
    tile: int,
    dtype: int,
    rank: int,
    columns: int,
) -> None:
    """hidden += x @ tile.T"""
    stride, itemsize = -(-columns // ROW_ALIGN) * ROW_ALIGN, _ITEMSIZES[dtype]
    for r in range(0, rank, _SHRINK_RANKS):
        weights = tile + r * stride * itemsize
        ahead = (weights + _LEAD, _SHRINK_RANKS * LANES * itemsize)
        for row in range(0, num_rows, _SHRINK_ROWS):
            _shrink_tile(
                (hidden + (row * RANK_BLOCK + r), RANK_BLOCK),
                (x[0], x[1], x[2] + row),
                (weights, stride, dtype),
                ahead,
                num_rows - row,
                columns,
                rank - r,
            )


@routine
def _expand(
    y: tuple[Pointer, int, Pointer],
    hidden: Pointer,
    num_rows: int,
    tile: int,
    dtype: int,
    rank: int,
    columns: int,
) -> None:
    """y += hidden @ tile"""
    stride, itemsize = -(-columns // ROW_ALIGN) * ROW_ALIGN, _ITEMSIZES[dtype]
    for column in range(0, columns, _EXPAND_COLUMNS):
        weights = tile + column * itemsize
        ahead = (tile + column * rank * itemsize + _LEAD, _EXPAND_COLUMNS * itemsize)
        for row in range(0, num_rows, _EXPAND_ROWS):
            _expand_tile(
                (y[0] + column, y[1], y[2] + row),
                (hidden + row * RANK_BLOCK, RANK_BLOCK),
                (weights, stride, dtype),
                ahead,
                num_rows - row,
                rank,
                columns - column,
                True,
            )


@routine
def _offset(widths: Array, part: int) -> int:
    offset = 0
    for earlier in range(part):
        offset += widths[earlier]
    return offset


@parallel
def _adapt_chunk(
    task: int,
    span: int,
    y: Array,
    x: Array,
    widths: Array,
    first_target: int,
    rows: Array,
    chunks: Array,
    pool: int,
    tile_width: int,
) -> None:
    chunk, first_part = divmod(task * span, len(widths))
    index, num_rows = start(rows) + chunks[chunk, 0], chunks[chunk, 1]
    table = table_at(chunks[chunk, 2])
    hidden = scratch(_HIDDEN_SIZE)
    for part in range(first_part, first_part + span):
        depth, width, offset = x.shape[1], widths[part], _offset(widths, part)
        header = (first_target + part) * HEADER_SIZE
        block = table[header + FIRST_BLOCK]
        for _ in range(table[header + NUM_BLOCKS]):
            rank, dtype, entry = table[block + RANK], table[block + DTYPE], block + TILES
            for i in range(num_rows * RANK_BLOCK):
                hidden[i] = table[block + CONSTANT]
            for column in range(0, depth, tile_width):
                source, columns = (start(x) + column, depth, index), min(tile_width, depth - column)
                if not table[block + CONSTANT]:
                    _shrink(hidden, source, num_rows, pool + table[entry], dtype, rank, columns)
                entry += 1
            scale = float_from_bits(table[block + SCALE])
            for i in range(num_rows * RANK_BLOCK):
                hidden[i] *= scale
            for column in range(0, width, tile_width):
                target = (start(y) + (offset + column), y.shape[1], index)
                columns = min(tile_width, width - column)
                _expand(target, hidden, num_rows, pool + table[entry], dtype, rank, columns)
                entry += 1
            block = entry


@kernel
def add_lora(
    threads: int,
    y: Array,
    x: Array,
    widths: Array,
    first_target: int,
    rows: Array,
    chunks: Array,
    pool: int,
    tile_width: int,
) -> None:
    """See Kernels.add_lora. `pool` is the address of the first page."""
    # A chunk's slices lie end to end in memory, so one task takes them all if there is enough work.
    span = len(widths) if len(chunks) >= 4 * threads else 1
    args = (span, y, x, widths, first_target, rows, chunks, pool, tile_width)
    _adapt_chunk(threads, len(chunks) * len(widths) // span, args)


@parallel
def _rescale_chunk(
    task: int,
    out: Array,
    source: Array,
    widths: Array,
    first_target: int,
    rows: Array,
    chunks: Array,
    pool: int,
    tile_width: int,
) -> None:
    chunk, part = divmod(task, len(widths))
    table = table_at(chunks[chunk, 2])
    entry = table[(first_target + part) * HEADER_SIZE + AFFINE]
    for column in range(0, widths[part] if entry else 0, tile_width):
        columns = min(tile_width, widths[part] - column)
        gains = floats_at(pool + table[entry + column // tile_width])
        shifts = gains + -(-columns // ROW_ALIGN) * ROW_ALIGN
        for member in range(chunks[chunk, 1]):
            at = rows[chunks[chunk, 0] + member] * out.shape[1] + _offset(widths, part) + column
            for i in range(0, columns, LANES):
                scaled = load(start(source) + (at + i), columns - i) * load(gains + i, LANES)
                store(start(out) + (at + i), scaled + load(shifts + i, LANES), columns - i)


@kernel
def rescale(
    threads: int,
    out: Array,
    source: Array,
    widths: Array,
    first_target: int,
    rows: Array,
    chunks: Array,
    pool: int,
    tile_width: int,
) -> None:
    """See Kernels.rescale."""
    args = (out, source, widths, first_target, rows, chunks, pool, tile_width)
    _rescale_chunk(threads, len(chunks) * len(widths), args)
