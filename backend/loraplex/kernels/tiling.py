"""Cuts an adapter's matrices into the tiles and the table that the kernels read."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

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

Copying = Callable[[], AbstractContextManager[None]]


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

    pages: list[torch.Tensor]  # uint8
    page_bytes: int
    table: np.ndarray  # as if the pages lay at the start of the pool
    tile_entries: np.ndarray  # which entries of the table are offsets of tiles
    num_targets: int

    def pinned(self, device: torch.device) -> "TiledAdapter":
        """A copy that the GPU can fetch by itself. Page by page, so that blocks are reused."""
        with torch.cuda.device(device):
            return replace(self, pages=[page.pin_memory() for page in self.pages])

    def move_into(self, pool: Pool, page_ids: Sequence[int]) -> None:
        """Swaps its pages for those that it was placed in. It must `move_out` to outlast them."""
        self.pages[:] = [pool.pages[page_id] for page_id in page_ids[: len(self.pages)]]

    def move_out(self) -> None:
        image = reserve(len(self.pages) * self.page_bytes).view(-1, self.page_bytes)
        self.pages[:] = [own.copy_(page) for own, page in zip(image, self.pages, strict=True)]

    def place(
        self, pool: Pool, page_ids: Sequence[int], copying: Copying = nullcontext
    ) -> "PlacedAdapter":
        """Overwrites those pages of the pool, inside `copying`."""
        with copying():
            for page, page_id in zip(self.pages, page_ids, strict=True):
                pool.pages[page_id].copy_(page, non_blocking=True)
        page_bytes = self.page_bytes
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
    # Adapters of one rank have the same plan, and making it takes longer than copying the tiles.
    ordered, affines = sorted(deltas.items()), affines or {}
    sources: list[torch.Tensor] = []
    forms = []
    for target, lora in ordered:
        own = (lora.a, lora.b) if lora.bias is None else (lora.a, lora.b, lora.bias)
        forms.append((target, *map(_form_of, own)))
        sources += own
    sources += affines.values()
    affine_forms = tuple((target, _form_of(affine)) for target, affine in affines.items())
    plan = _plan(tuple(forms), affine_forms, num_targets, page)

    cuts, table = plan.cuts.copy(), plan.table.copy()
    cuts[:, 1] += np.array([source.data_ptr() for source in sources], np.int64)[plan.cut_sources]
    scales = np.array([lora.scale for _, lora in ordered], np.float32).view(np.int32)
    table[plan.scale_entries] = scales[table[plan.scale_entries]]
    image = reserve(_round_up(plan.end, page.num_bytes))
    if (bad := cut_tiles(image.data_ptr(), cuts)) >= 0:
        raise NotFiniteError(bad)
    pages = list(image.view(-1, page.num_bytes))
    return TiledAdapter(pages, page.num_bytes, table, plan.tile_entries, num_targets)


# A tensor's shape, strides and dtype.
_Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


def _form_of(tensor: torch.Tensor) -> _Form:
    return tensor.shape, tensor.stride(), tensor.dtype


class _Plan(NamedTuple):
    cuts: np.ndarray  # for cut_tiles, with addresses that count from the start of their source
    cut_sources: np.ndarray
    table: np.ndarray  # with the index of a delta in place of its scale
    scale_entries: np.ndarray
    tile_entries: np.ndarray
    end: int


@lru_cache(32)
def _plan(
    deltas: tuple[Any, ...],
    affines: tuple[tuple[int, _Form], ...],
    num_targets: int,
    page: PageShape,
) -> _Plan:
    cutter = _Cutter(num_targets, page)
    for index, delta in enumerate(deltas):
        cutter.add_delta(index, *delta)
    for target, form in affines:
        cutter.table[target * layout.HEADER_SIZE + layout.AFFINE] = len(cutter.table)
        cutter.add_tiles(target, cutter.next_source(form), 0, 2)
    lists = (cutter.cut_sources, cutter.table, cutter.scale_entries, cutter.tile_entries)
    sources, table, scales, tiles = (np.array(values, np.int64) for values in lists)
    cuts = np.array(cutter.cuts, np.int64).reshape(-1, 9)
    return _Plan(cuts, sources, table, scales, tiles, cutter.end)


class _Source(NamedTuple):
    """A matrix as its tiles read it."""

    number: int
    row_step: int
    column_step: int
    width: int
    dtype: torch.dtype


class _Cutter:
    """Plans the tiles. A kernel then copies them all, without the GIL."""

    def __init__(self, num_targets: int, page: PageShape) -> None:
        self._page_bytes, self._tile_width = page.num_bytes, page.tile_width
        self._numbers = itertools.count()
        self.table = [0] * (num_targets * layout.HEADER_SIZE)
        self.scale_entries: list[int] = []
        self.tile_entries: list[int] = []
        self.cuts: list[int] = []
        self.cut_sources: list[int] = []
        self.end = 0

    def next_source(self, form: _Form, *, transposed: bool = False) -> _Source:
        """A vector is one row."""
        shape, strides, dtype = form
        row_step, column_step = (0, *strides)[-2:][:: -1 if transposed else 1]
        width = shape[0 if transposed else -1]
        return _Source(next(self._numbers), row_step, column_step, width, dtype)

    def add_delta(
        self, index: int, target: int, a_form: _Form, b_form: _Form, bias: _Form | None = None
    ) -> None:
        table, first = self.table, len(self.table)
        (rank, depth), dtype = a_form[0], layout.DTYPES.index(a_form[2])
        starts = range(0, rank, layout.RANK_BLOCK)
        a, b = self.next_source(a_form), self.next_source(b_form, transposed=True)
        for start in starts:
            count = min(layout.RANK_BLOCK, rank - start)
            self.scale_entries.append(len(table) + layout.SCALE)
            table += (count, index, dtype, 0)
            self.add_tiles(target, a, start, count)
            self.add_tiles(target, b, start, count)
        if bias is not None:
            self.scale_entries.append(len(table) + layout.SCALE)
            table += (1, index, dtype, 1, *[0] * -(-depth // self._tile_width))
            self.add_tiles(target, self.next_source(bias), 0, 1)
        count, header = len(starts) + (bias is not None), target * layout.HEADER_SIZE
        table[header : header + layout.AFFINE] = (first, count, (len(table) - first) // count)

    def add_tiles(self, target: int, matrix: _Source, start: int, count: int) -> None:
        """Its rows [start, start + count)."""
        number, row_step, column_step, width, dtype = matrix
        for column in range(0, width, self._tile_width):
            columns = min(self._tile_width, width - column)
            size = count * _round_up(columns, layout.ROW_ALIGN) * dtype.itemsize
            if self.end % self._page_bytes + size > self._page_bytes:
                self.end = _round_up(self.end, self._page_bytes)
            offset = (start * row_step + column * column_step) * dtype.itemsize
            self.cuts += (self.end, offset, row_step, column_step, count, columns)
            self.cuts += (dtype.itemsize, _EXPONENTS[dtype], target)
            self.cut_sources.append(number)
            self.tile_entries.append(len(self.table))
            self.table.append(self.end)
            self.end += _round_up(size, _TILE_ALIGN)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
