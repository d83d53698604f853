"""Builds a step's tables on the host, and sends them to the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import NO_SLOT, PAGE_TOKENS, AttentionBatch, LoraBatch
from loraplex.kernels.tiling import PlacedAdapter


class Run(NamedTuple):
    """Consecutive tokens of one sequence, which take consecutive rows of the step."""

    token_ids: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[int]
    adapter: PlacedAdapter | None


@dataclass(frozen=True)
class Batch:
    """All that a forward pass needs to know of its step."""

    token_ids: torch.Tensor
    attention: AttentionBatch
    lora: LoraBatch | None


def build_batch(
    runs: Sequence[Run], kernels: Kernels, group_size: int, static: torch.Tensor | None = None
) -> Batch:
    """With a `static` buffer, the runs must be one token each. The tables are then padded to one
    of a few sizes and written there, so that steps of one size have the same addresses.
    Only the GPU kernels pass over that padding."""
    tile_tokens = kernels.tile_tokens(group_size, max(len(run.token_ids) for run in runs))
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    tiles: list[int] = []
    pages: list[int] = []
    groups: dict[PlacedAdapter, list[int]] = {}
    for run in runs:
        row, length = len(token_ids), len(run.token_ids)
        for done in range(0, length, tile_tokens):
            tiles += (row + done, min(tile_tokens, length - done), run.start + done, len(pages))
        span = range(run.start, run.start + length)
        token_ids += run.token_ids
        positions += span
        slots += [run.pages[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS for p in span]
        pages += run.pages
        if run.adapter is not None:
            groups.setdefault(run.adapter, []).extend(range(row, row + length))

    chunk_rows = kernels.chunk_rows(max(map(len, groups.values()), default=0))
    rows: list[int] = []
    chunks: list[int] = []
    for adapter, group in groups.items():
        address = adapter.table.data_ptr()
        for done in range(0, len(group), chunk_rows):
            chunks += (len(rows) + done, min(chunk_rows, len(group) - done), address)
        rows += group

    if static is not None:
        size = _bucket(len(runs))
        for table, filler in ((token_ids, 0), (positions, 0), (slots, NO_SLOT), (rows, 0)):
            table += [filler] * (size - len(table))
        tiles += [0] * (4 * size - len(tiles))
        if num_chunks := len(chunks) // 3:
            chunks += [0, 0, chunks[-1]] * (_bucket(num_chunks) - num_chunks)

    sent = _send(
        kernels.device,
        static,
        token_ids=token_ids,
        positions=positions,
        slots=slots,
        tiles=tiles,
        rows=rows,
        chunks=chunks,
        pages=pages,
    )
    attention = AttentionBatch(
        sent["positions"], sent["slots"], sent["tiles"].view(-1, 4), sent["pages"], tile_tokens
    )
    lora = None
    if groups:
        max_blocks = max(adapter.max_blocks for adapter in groups)
        lora = LoraBatch(sent["rows"], sent["chunks"].view(-1, 3), chunk_rows, max_blocks)
    return Batch(sent["token_ids"], attention, lora)


def static_size(num_rows: int, num_pages: int) -> int:
    """Entries that a static buffer needs: eleven for a row, and one of padding for each table."""
    return 11 * _bucket(num_rows) + num_pages + 7


def _bucket(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power


def _send(
    device: torch.device, static: torch.Tensor | None, **tables: list[int]
) -> dict[str, torch.Tensor]:
    flat: list[int] = []
    spans = {}
    for name, table in tables.items():
        spans[name] = slice(len(flat), len(flat) + len(table))
        # Keep each on 16 bytes: Triton-lang compiles a kernel again for each new alignment.
        flat += table + [0] * (len(table) % 2)
    host = torch.from_numpy(np.array(flat, np.int64))
    buffer = host.to(device) if static is None else static[: len(host)].copy_(host)
    return {name: buffer[span] for name, span in spans.items()}
