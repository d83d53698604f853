"""LoRA's expand, done inside the kernel that reads a projection's result, to save its launch.

Each row reads B for itself, so it suits steps with about one row for each adapter.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from loraplex.kernels import layout
from loraplex.kernels.triton.lora import Shrunk

_RANKS, _ROW_ALIGN = tl.constexpr(layout.RANK_BLOCK), tl.constexpr(layout.ROW_ALIGN)
_HEADER_SIZE, _SEGMENT_SIZE = tl.constexpr(layout.HEADER_SIZE), tl.constexpr(layout.SEGMENT_SIZE)
_FIRST_BLOCK, _NUM_BLOCKS = tl.constexpr(layout.FIRST_BLOCK), tl.constexpr(layout.NUM_BLOCKS)
_BLOCK_SIZE, _CONSTANT = tl.constexpr(layout.BLOCK_SIZE), tl.constexpr(layout.CONSTANT)
_RANK, _SCALE, _TILES = map(tl.constexpr, (layout.RANK, layout.SCALE, layout.TILES))
# The arguments that vary from layer to layer and step to step.
GENERAL = ["first_target", "max_blocks"]


class Unexpanded(NamedTuple):
    """A projection's result without its deltas. It is no tensor, so nothing can use it as one."""

    base: torch.Tensor
    shrunk: Shrunk


def width_of(x: Any) -> int:
    return (x.base if isinstance(x, Unexpanded) else x).shape[1]


def operands(x: Any, widths: Any = None) -> tuple[torch.Tensor, tuple[object, ...]]:
    """The tensor, and the arguments that end those of `with_delta`.

    The deltas are added here, unless their slices have the widths that the caller expects.
    """
    if isinstance(x, Unexpanded):
        x, (hidden, linear, batch, pool) = x.base, (shrunk := x.shrunk)
        if linear.widths == (widths or (x.shape[1],)):
            tables = (batch.owners, batch.segments, pool.pages, linear.first_target)
            sizes = (linear.in_features, pool.tile_width, hidden.shape[2])
            return x, (hidden, *tables, batch.max_blocks, *sizes)
        shrunk.expand(x)
    return x, (None, None, None, None, 0, 0, 0, 0, 0)


@triton.jit
def with_delta(
    values: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    parts: tl.constexpr,
    hidden: tl.tensor,
    owners: tl.tensor,
    segments: tl.tensor,
    pool: tl.tensor,
    first_target: int,
    max_blocks: int,
    depth: tl.constexpr,
    tile_width: tl.constexpr,
    splits: tl.constexpr,
) -> tl.tensor:
    """`values` are those columns of the row's slice `part`, which is `width` wide.

    Both may be numbers, or tensors that broadcast to `values`.
    """
    if hidden is not None:
        owner = tl.load(owners + row)
        if owner > 0:
            table = tl.load(segments + (owner - 1) * _SEGMENT_SIZE + 2)
            table = table.to(tl.pointer_type(tl.int64))
            header = table + (first_target + part) * _HEADER_SIZE
            index = columns // tile_width
            stride = tl.minimum(tile_width, width - index * tile_width)
            stride = (stride + _ROW_ALIGN - 1) // _ROW_ALIGN * _ROW_ALIGN
            total = values.to(tl.float32)
            for block in range(max_blocks):
                has = block < tl.load(header + _NUM_BLOCKS)
                entry = table + tl.load(header + _FIRST_BLOCK)
                entry += block * tl.load(header + _BLOCK_SIZE)
                rank, is_bias = tl.load(entry + _RANK, has, 0), tl.load(entry + _CONSTANT, has, 0)
                scale = tl.load(entry + _SCALE, has, 0).to(tl.int32).to(tl.float32, bitcast=True)
                tiles = entry + _TILES + (depth + tile_width - 1) // tile_width
                tile = pool + tl.load(tiles + index, inside & has, 0)
                b = tile.to(tl.pointer_type(values.dtype)) + columns % tile_width
                own = hidden + ((row * parts + part) * max_blocks + block) * splits * _RANKS
                for r in tl.static_range(_RANKS):
                    factor = tl.load(own + r, r < rank, 0.0)
                    for split in tl.static_range(1, splits):
                        factor += tl.load(own + split * _RANKS + r, r < rank, 0.0)
                    factor = scale * tl.where(is_bias != 0, 1.0, factor)
                    total += factor * tl.load(b + r * stride, inside & (r < rank), 0.0)
            values = total.to(values.dtype)
    return values
