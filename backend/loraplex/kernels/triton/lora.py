"""Grouped LoRA: shrink to the ranks, then expand into the output.

Both grids run over the step's segments, and a program whose adapter lacks its slice or rank block
leaves at once, so work follows real tokens and true ranks.

Output widths are not `constexpr`, because the head's is the vocabulary, which an adapter may grow.
Triton-lang then compiles two variants: for widths that are multiples of 16, and for the others.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from loraplex.kernels import layout
from loraplex.kernels.layout import Linear, LoraBatch, Pool

_RANKS = tl.constexpr(layout.RANK_BLOCK)
_ROW_ALIGN = tl.constexpr(layout.ROW_ALIGN)
_HEADER_SIZE = tl.constexpr(layout.HEADER_SIZE)
_FIRST_BLOCK = tl.constexpr(layout.FIRST_BLOCK)
_NUM_BLOCKS = tl.constexpr(layout.NUM_BLOCKS)
_AFFINE = tl.constexpr(layout.AFFINE)
_CONSTANT = tl.constexpr(layout.CONSTANT)
_RANK = tl.constexpr(layout.RANK)
_SCALE = tl.constexpr(layout.SCALE)
_SEGMENT_SIZE = tl.constexpr(layout.SEGMENT_SIZE)
_TILES = tl.constexpr(layout.TILES)


@triton.jit
def _find_header(
    segments: tl.tensor, target: tl.tensor, width_1: int, width_2: int
) -> tuple[tl.tensor, ...]:
    """This program's segment, its adapter's table, and the header of its expert's target."""
    segment = segments + tl.program_id(0) * _SEGMENT_SIZE
    table = tl.load(segment + 2).to(tl.pointer_type(tl.int64))
    parts = tl.where(width_2 > 0, 3, tl.where(width_1 > 0, 2, 1))
    return segment, table, table + (target + tl.load(segment + 3) * parts) * _HEADER_SIZE


@triton.jit
def _open_segment(
    segments: tl.tensor, target: tl.tensor, width_1: int, width_2: int
) -> tuple[tl.tensor, ...]:
    """This program's place in `rows` and its length, and the target's blocks and their number."""
    segment, table, header = _find_header(segments, target, width_1, width_2)
    blocks = table + tl.load(header + _FIRST_BLOCK)
    length = tl.load(segment + 1)
    num_blocks = tl.where(length > 0, tl.load(header + _NUM_BLOCKS), 0)  # none for padding
    return tl.load(segment), length, blocks, num_blocks.to(tl.int32)


@triton.jit
def _find_columns(
    width_0: int, width_1: int, width_2: int, block_n: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's slice, its first column there, and the slice's width and place in a row.

    The grid's second axis runs over the first slice's columns, then the second's, and so on.
    """
    end_0 = tl.cdiv(width_0, block_n)
    end_1 = end_0 + tl.cdiv(width_1, block_n)
    step = tl.program_id(1)
    part = (step >= end_0).to(tl.int32) + (step >= end_1).to(tl.int32)
    first = (step - tl.where(part == 0, 0, tl.where(part == 1, end_0, end_1))) * block_n
    width = tl.where(part == 0, width_0, tl.where(part == 1, width_1, width_2))
    offset = tl.where(part == 0, 0, tl.where(part == 1, width_0, width_0 + width_1))
    return part, first, width, offset


@triton.jit
def _load_columns(
    pool: tl.tensor,
    tiles: tl.tensor,
    rank: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    dtype: tl.constexpr,
    tile_width: tl.constexpr,
    count: tl.constexpr,
) -> tl.tensor:
    """[_RANKS, count] of a matrix, from column `first`. Zero past its rank and width."""
    index = first // tile_width
    tile = tl.multiple_of((pool + tl.load(tiles + index)).to(tl.pointer_type(dtype)), 16)
    stride = tl.cdiv(tl.minimum(tile_width, width - index * tile_width), _ROW_ALIGN) * _ROW_ALIGN
    ranks = tl.arange(0, _RANKS)[:, None]
    columns = (tl.multiple_of(first % tile_width, count) + tl.arange(0, count))[None, :]
    return tl.load(tile + ranks * stride + columns, (ranks < rank) & (columns < stride), 0.0)


@triton.jit(do_not_specialize=["first_target", "max_blocks"])
def _shrink(
    hidden: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    segments: tl.tensor,
    pool: tl.tensor,
    first_target: int,
    max_blocks: int,
    depth: tl.constexpr,
    width_0: int,
    width_1: int,
    width_2: int,
    tile_width: tl.constexpr,
    splits: tl.constexpr,
    block_m: tl.constexpr,
    block_k: tl.constexpr,
) -> None:
    part, block = tl.program_id(1) // max_blocks, tl.program_id(1) % max_blocks
    start, length, blocks, num_blocks = _open_segment(
        segments, first_target + part, width_1, width_2
    )
    if block < num_blocks:
        width = tl.where(part == 0, width_0, tl.where(part == 1, width_1, width_2))
        entry = blocks + block * (_TILES + tl.cdiv(depth, tile_width) + tl.cdiv(width, tile_width))
        rank = tl.load(entry + _RANK) - tl.load(entry + _CONSTANT)  # a bias has no A to read
        members = tl.arange(0, block_m)[:, None]
        row = tl.load(rows + start + members, members < length, 0)
        span: tl.constexpr = (depth + splits * block_k - 1) // (splits * block_k) * block_k
        first = tl.program_id(2) * span
        total = tl.zeros((block_m, _RANKS), tl.float32)
        for k in range(first, tl.minimum(first + span, depth), block_k):
            columns = (tl.multiple_of(k, block_k) + tl.arange(0, block_k))[None, :]
            inputs = tl.load(x + row * depth + columns, (members < length) & (columns < depth), 0.0)
            a = _load_columns(
                pool, entry + _TILES, rank, k, depth, x.dtype.element_ty, tile_width, block_k
            )
            total = tl.dot(inputs, tl.trans(a), total, input_precision="ieee")
        slot = (row * tl.num_programs(1) + tl.program_id(1)) * splits
        at = (slot + tl.program_id(2)) * _RANKS + tl.arange(0, _RANKS)[None, :]
        tl.store(hidden + at, total, members < length)


@triton.jit(do_not_specialize=["first_target", "max_blocks"])
def _expand(
    y: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    segments: tl.tensor,
    pool: tl.tensor,
    first_target: int,
    max_blocks: int,
    depth: tl.constexpr,
    width_0: int,
    width_1: int,
    width_2: int,
    tile_width: tl.constexpr,
    splits: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    parts = tl.where(width_2 > 0, 3, tl.where(width_1 > 0, 2, 1))
    part, first, width, offset = _find_columns(width_0, width_1, width_2, block_n)
    start, length, entry, num_blocks = _open_segment(
        segments, first_target + part, width_1, width_2
    )
    if num_blocks > 0:
        members = tl.arange(0, block_m)[:, None]
        row = tl.load(rows + start + members, members < length, 0)
        columns = (first + tl.arange(0, block_n))[None, :]
        out = y + row * (width_0 + width_1 + width_2) + offset + columns
        inside = (members < length) & (columns < width)
        total = tl.load(out, inside, 0.0).to(tl.float32)
        b_tiles: tl.constexpr = _TILES + (depth + tile_width - 1) // tile_width
        for block in range(num_blocks):
            slot = ((row * parts + part) * max_blocks + block) * splits
            # Partial sums are added in a fixed order: atomics would make greedy output vary.
            shrunk = tl.zeros((block_m, _RANKS), tl.float32)
            for split in tl.static_range(splits):
                at = (slot + split) * _RANKS + tl.arange(0, _RANKS)[None, :]
                shrunk += tl.load(hidden + at, members < length, 0.0)
            shrunk = tl.where(tl.load(entry + _CONSTANT) != 0, 1.0, shrunk)
            rank = tl.load(entry + _RANK)
            b = _load_columns(
                pool, entry + b_tiles, rank, first, width, y.dtype.element_ty, tile_width, block_n
            )
            scale = tl.load(entry + _SCALE).to(tl.int32).to(tl.float32, bitcast=True)
            total += scale * tl.dot(shrunk.to(b.dtype), b, input_precision="ieee")
            entry += b_tiles + tl.cdiv(width, tile_width)
        tl.store(out, total.to(y.dtype.element_ty), inside)


class Shrunk(NamedTuple):
    """x @ A.T for each adapted row, as [rows, slices * blocks, splits, RANK_BLOCK] in fp32."""

    hidden: torch.Tensor
    linear: Linear
    batch: LoraBatch
    pool: Pool

    @classmethod
    def room(
        cls, x: torch.Tensor, linear: Linear, batch: LoraBatch, pool: Pool, most_splits: int = 8
    ) -> "Shrunk":
        # Few segments cannot fill a GPU, so each one's sum over the input is shared out.
        splits = triton.next_power_of_2(triton.cdiv(linear.in_features, _block_k(x, batch, pool)))
        splits = min(splits, most_splits, 8 if batch.segment_rows <= 16 else 4)
        shape = (len(x), len(linear.widths) * batch.max_blocks, splits, layout.RANK_BLOCK)
        return cls(x.new_empty(shape, dtype=torch.float32), linear, batch, pool)

    def shrink(self, x: torch.Tensor) -> None:
        grid = (len(self.batch.segments), *self.hidden.shape[1:3])
        _shrink[grid](self.hidden, x, *self._arguments(), _block_k(x, self.batch, self.pool))

    def expand(self, y: torch.Tensor) -> None:
        few_rows = self.batch.segment_rows <= 16
        block_n = min(128 if few_rows else 64, self.pool.tile_width)  # any wider, registers spill
        steps = sum(triton.cdiv(width, block_n) for width in self.linear.widths)
        # Small programs, since each waits on a chain of table reads: 14% quicker than four warps.
        _expand[len(self.batch.segments), steps](
            y, self.hidden, *self._arguments(), block_n, num_warps=2 - few_rows, num_stages=1
        )

    def _arguments(self) -> tuple[object, ...]:
        hidden, linear, batch, pool = self
        return (
            *(batch.rows, batch.segments, pool.pages, linear.first_target, batch.max_blocks),
            *(linear.in_features, *(*linear.widths, 0, 0)[:3]),
            *(pool.tile_width, hidden.shape[2], batch.segment_rows),
        )


def _block_k(x: torch.Tensor, batch: LoraBatch, pool: Pool) -> int:
    # Measured on an H200: halving or doubling a block, or the splits, gained nothing.
    is_wide = batch.segment_rows <= 16 and x.dtype != torch.float32
    return min(256 if is_wide else 128, pool.tile_width)


def add_lora(
    y: torch.Tensor, x: torch.Tensor, linear: Linear, batch: LoraBatch, pool: Pool
) -> None:
    """See Kernels.add_lora. The adapters must be stored in the dtype of `x`."""
    shrunk = Shrunk.room(x, linear, batch, pool)
    shrunk.shrink(x)
    shrunk.expand(y)


@triton.jit(do_not_specialize=["target"])
def _rescale(
    out: tl.tensor,
    source: tl.tensor,
    rows: tl.tensor,
    segments: tl.tensor,
    pool: tl.tensor,
    target: int,
    row_stride: int,
    width_0: int,
    width_1: int,
    width_2: int,
    tile_width: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    part, first, width, offset = _find_columns(width_0, width_1, width_2, block_n)
    segment, table, header = _find_header(segments, target + part, width_1, width_2)
    entry = tl.load(header + _AFFINE)
    if entry > 0:
        index = first // tile_width
        gains = (pool + tl.load(table + entry + index)).to(tl.pointer_type(tl.float32))
        stride = (
            tl.cdiv(tl.minimum(tile_width, width - index * tile_width), _ROW_ALIGN) * _ROW_ALIGN
        )
        members, columns = tl.arange(0, block_m)[:, None], (first + tl.arange(0, block_n))[None, :]
        gain = tl.load(gains + columns % tile_width, columns < width, 0.0)
        shift = tl.load(gains + stride + columns % tile_width, columns < width, 0.0)
        real = members < tl.load(segment + 1)
        at = tl.load(rows + tl.load(segment) + members, real, 0) * row_stride + offset + columns
        values = tl.load(source + at, real & (columns < width), 0.0).to(tl.float32)
        result = (gain * values + shift).to(out.dtype.element_ty)
        tl.store(out + at, result, real & (columns < width))


def rescale(
    out: torch.Tensor,
    source: torch.Tensor,
    widths: tuple[int, ...],
    first_target: int,
    batch: LoraBatch,
    pool: Pool,
) -> None:
    """See Kernels.rescale."""
    block_n = min(128, pool.tile_width)
    steps = sum(triton.cdiv(width, block_n) for width in widths)
    _rescale[len(batch.segments), steps](
        *(out, source, batch.rows, batch.segments, pool.pages, first_target, out.shape[1]),
        *(*(*widths, 0, 0)[:3], pool.tile_width, batch.segment_rows, block_n),
    )
