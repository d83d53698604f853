"""Cuts an adapter's matrices into the tiles and the table that the kernels read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from loraplex.kernels import layout
from loraplex.kernels.layout import PageShape, Pool

# Tiles start on a cache line.
_TILE_ALIGN = 64


@dataclass(frozen=True)
class LoraWeights:
    """One target's delta: y += scale * (x @ a.T) @ b.T"""

    a: torch.Tensor  # [rank, in_features]
    b: torch.Tensor  # [out_features, rank], of a's dtype
    scale: float


@dataclass(frozen=True)
class TiledAdapter:
    """An adapter in host memory, ready to be copied into any free pages."""

    pages: torch.Tensor  # [pages, page bytes] uint8
    table: np.ndarray  # as if the pages lay at the start of the pool
    tile_entries: np.ndarray  # which entries of the table are offsets of tiles
    max_blocks: int

    def place(self, pool: Pool, page_ids: Sequence[int]) -> "PlacedAdapter":
        """Overwrites those pages of the pool."""
        for page, page_id in zip(self.pages, page_ids, strict=True):
            pool.pages[page_id].copy_(page)
        page_bytes = pool.page.num_bytes
        index, offset = np.divmod(self.table[self.tile_entries], page_bytes)
        table = self.table.copy()
        table[self.tile_entries] = np.array(page_ids, np.int64)[index] * page_bytes + offset
        return PlacedAdapter(torch.from_numpy(table).to(pool.pages.device), self.max_blocks)


@dataclass(frozen=True, eq=False)
class PlacedAdapter:
    """An adapter in the pool. A step holds only its table's address, so keep this alive."""

    table: torch.Tensor
    max_blocks: int


def tile_adapter(
    weights: Mapping[int, LoraWeights], num_targets: int, page: PageShape
) -> TiledAdapter:
    """Lays out the deltas, which are keyed by target. Both A and B become [rank, columns] tiles."""
    page_bytes, tile_width = page.num_bytes, page.tile_width
    table = [0] * (num_targets * layout.HEADER_SIZE)
    tile_entries: list[int] = []
    tiles: list[torch.Tensor] = []
    end = max_blocks = 0
    for target, lora in sorted(weights.items()):
        blocks = list(
            zip(lora.a.split(layout.RANK_BLOCK), lora.b.T.split(layout.RANK_BLOCK), strict=True)
        )
        max_blocks = max(max_blocks, len(blocks))
        table[target * layout.HEADER_SIZE + layout.FIRST_BLOCK] = len(table)
        table[target * layout.HEADER_SIZE + layout.NUM_BLOCKS] = len(blocks)
        for a, b in blocks:
            scale_bits = int(np.float32(lora.scale).view(np.int32))
            table += [len(a), scale_bits, layout.DTYPES.index(a.dtype)]
            for tile in (*a.split(tile_width, 1), *b.split(tile_width, 1)):
                size = _round_up(_padded_bytes(tile), _TILE_ALIGN)
                if end % page_bytes + size > page_bytes:
                    end = _round_up(end, page_bytes)
                tile_entries.append(len(table))
                table.append(end)
                tiles.append(tile)
                end += size

    image = torch.zeros(_round_up(end, page_bytes), dtype=torch.uint8)
    for tile, entry in zip(tiles, tile_entries, strict=True):
        rank, width = tile.shape
        room = image[table[entry] : table[entry] + _padded_bytes(tile)]
        room.view(tile.dtype).view(rank, -1)[:, :width] = tile
    return TiledAdapter(
        image.view(-1, page_bytes),
        np.array(table, np.int64),
        np.array(tile_entries, np.int64),
        max_blocks,
    )


def _padded_bytes(tile: torch.Tensor) -> int:
    rank, width = tile.shape
    return rank * _round_up(width, layout.ROW_ALIGN) * tile.dtype.itemsize


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
