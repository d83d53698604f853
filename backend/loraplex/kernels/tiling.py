"""Cuts an adapter's matrices into the tiles and the table that the kernels read."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from loraplex.kernels import layout
from loraplex.kernels.cpu.cutting import cut_tiles
from loraplex.kernels.layout import PageShape, Pool
from loraplex.kernels.memory import reserve

# Tiles start on a cache line.
_TILE_ALIGN = 64
# The bits that are all set in NaN and infinity.
_EXPONENTS = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}


@dataclass(frozen=True)
class LoraWeights:
    """One target's delta: y += scale * ((x @ a.T) @ b.T + bias)"""

    a: torch.Tensor  # [rank, in_features]
    b: torch.Tensor  # [out_features, rank], of a's dtype
    scale: float
    bias: torch.Tensor | None = None  # [out_features], of a's dtype


class NotFiniteError(ValueError):
    def __init__(self, target: int) -> None:
        super().__init__(f"target {target} holds NaN or infinity")
        self.target = target


@dataclass(frozen=True)
class TiledAdapter:
    """An adapter in host memory, ready to be copied into any free pages."""

    pages: torch.Tensor  # [pages, page bytes] uint8
    table: np.ndarray  # as if the pages lay at the start of the pool
    tile_entries: np.ndarray  # which entries of the table are offsets of tiles
    num_targets: int

    def place(self, pool: Pool, page_ids: Sequence[int]) -> "PlacedAdapter":
        """Overwrites those pages of the pool."""
        for page, page_id in zip(self.pages, page_ids, strict=True):
            pool.pages[page_id].copy_(page)
        page_bytes = pool.page.num_bytes
        index, offset = np.divmod(self.table[self.tile_entries], page_bytes)
        table = self.table.copy()
        table[self.tile_entries] = np.array(page_ids, np.int64)[index] * page_bytes + offset
        return PlacedAdapter(table, self.num_targets, pool.pages.device)


class PlacedAdapter:
    """The table of an adapter in the pool."""

    def __init__(self, table: np.ndarray, num_targets: int, device: torch.device) -> None:
        self.host_table = table
        self.headers = table[: num_targets * layout.HEADER_SIZE].reshape(num_targets, -1)
        self.table = torch.from_numpy(table).to(device)
        self.max_blocks = int(self.headers[:, layout.NUM_BLOCKS].max())

    @property
    def placed(self) -> "PlacedAdapter":
        """So that a bare table can stand in a batch."""
        return self


def mix(terms: Sequence[tuple[PlacedAdapter, float]]) -> PlacedAdapter:
    """A table whose deltas are the weighted sum of those adapters'. No tile is copied.

    Gains and shifts are the first adapter's, whatever its weight.
    """
    first = terms[0][0]
    headers, pieces, end = first.headers.copy(), [], len(first.host_table)
    for target, header in enumerate(headers):
        header[layout.FIRST_BLOCK], header[layout.NUM_BLOCKS] = end, 0
        for part, weight in terms:
            start, count, size, _ = part.headers[target].tolist()
            if count and weight:
                blocks = part.host_table[start : start + count * size].copy()
                scales = blocks[layout.SCALE :: size].astype(np.int32).view(np.float32)
                blocks[layout.SCALE :: size] = (scales * np.float32(weight)).view(np.int32)
                header[layout.NUM_BLOCKS] += count
                header[layout.BLOCK_SIZE] = size
                pieces.append(blocks)
                end += len(blocks)
    table = np.concatenate([headers.ravel(), first.host_table[headers.size :], *pieces])
    return PlacedAdapter(table, len(headers), first.table.device)


def tile_adapter(
    deltas: Mapping[int, LoraWeights],
    num_targets: int,
    page: PageShape,
    affines: Mapping[int, torch.Tensor] | None = None,
) -> TiledAdapter:
    """Both maps are keyed by target, and hold CPU tensors. An affine is [2, width] in fp32."""
    cutter = _Cutter(num_targets, page)
    for target, lora in sorted(deltas.items()):
        cutter.add_delta(target, lora)
    for target, affine in (affines or {}).items():
        cutter.table[target * layout.HEADER_SIZE + layout.AFFINE] = len(cutter.table)
        cutter.add_tiles(target, _Source.of(affine), 0, 2)

    image = reserve(_round_up(cutter.end, page.num_bytes))
    bad = cut_tiles(image.data_ptr(), np.array(cutter.cuts, np.int64).reshape(-1, 9))
    if bad >= 0:
        raise NotFiniteError(bad)
    table, entries = np.array(cutter.table, np.int64), np.array(cutter.tile_entries, np.int64)
    return TiledAdapter(image.view(-1, page.num_bytes), table, entries, num_targets)


class _Source(NamedTuple):
    """A matrix as plain integers, which are far quicker to work with than a tensor."""

    address: int
    row_step: int
    column_step: int
    width: int
    itemsize: int
    exponent: int

    @classmethod
    def of(cls, matrix: torch.Tensor, *, transposed: bool = False) -> "_Source":
        row_step, column_step = matrix.stride()[:: -1 if transposed else 1]
        width, dtype = matrix.shape[not transposed], matrix.dtype
        return cls(
            matrix.data_ptr(), row_step, column_step, width, dtype.itemsize, _EXPONENTS[dtype]
        )


class _Cutter:
    """Plans the tiles. A kernel then copies them all, without the GIL."""

    def __init__(self, num_targets: int, page: PageShape) -> None:
        self._page_bytes, self._tile_width = page.num_bytes, page.tile_width
        self.table = [0] * (num_targets * layout.HEADER_SIZE)
        self.tile_entries: list[int] = []
        self.cuts: list[int] = []
        self.end = 0

    def add_delta(self, target: int, lora: LoraWeights) -> None:
        table, first = self.table, len(self.table)
        (rank, depth), dtype = lora.a.shape, layout.DTYPES.index(lora.a.dtype)
        (scale,) = struct.unpack("i", np.float32(lora.scale).tobytes())
        starts = range(0, rank, layout.RANK_BLOCK)
        a, b = _Source.of(lora.a), _Source.of(lora.b, transposed=True)
        for start in starts:
            count = min(layout.RANK_BLOCK, rank - start)
            table += (count, scale, dtype, 0)
            self.add_tiles(target, a, start, count)
            self.add_tiles(target, b, start, count)
        if lora.bias is not None:
            table += (1, scale, dtype, 1, *[0] * -(-depth // self._tile_width))
            self.add_tiles(target, _Source.of(lora.bias[None]), 0, 1)
        count, header = len(starts) + (lora.bias is not None), target * layout.HEADER_SIZE
        table[header : header + layout.AFFINE] = (first, count, (len(table) - first) // count)

    def add_tiles(self, target: int, matrix: _Source, start: int, count: int) -> None:
        """Its rows [start, start + count)."""
        address, row_step, column_step, width, itemsize, exponent = matrix
        for column in range(0, width, self._tile_width):
            columns = min(self._tile_width, width - column)
            size = count * _round_up(columns, layout.ROW_ALIGN) * itemsize
            if self.end % self._page_bytes + size > self._page_bytes:
                self.end = _round_up(self.end, self._page_bytes)
            source = address + (start * row_step + column * column_step) * itemsize
            self.cuts += (self.end, source, row_step, column_step, count, columns)
            self.cuts += (itemsize, exponent, target)
            self.tile_entries.append(len(self.table))
            self.table.append(self.end)
            self.end += _round_up(size, _TILE_ALIGN)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
