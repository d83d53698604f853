"""Builds a step's tables on the host, and sends them to the device in one copy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import NO_SLOT, PAGE_TOKENS, AttentionBatch, LoraBatch
from loraplex.kernels.tiling import PlacedAdapter


class Resident(Protocol):
    """An adapter in the pool."""

    @property
    def placed(self) -> PlacedAdapter: ...


A = TypeVar("A", bound=Resident)


class Run(NamedTuple, Generic[A]):
    """Consecutive tokens of one sequence, which take consecutive rows of the step."""

    token_ids: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[int]
    adapter: A | None
    # Embeddings that are given, not looked up: the index of the first token, and the rows.
    given: Sequence[tuple[int, torch.Tensor]] = ()
    # Where a model may keep what it needs of the sequence besides its pages.
    state: dict[str, Any] | None = None


@dataclass(frozen=True)
class Batch(Generic[A]):
    """All that a forward pass needs to know of its step."""

    token_ids: torch.Tensor
    attention: AttentionBatch
    lora: LoraBatch | None
    groups: Mapping[A, list[int]]  # the rows of each adapter
    given: Sequence[tuple[int, torch.Tensor]]  # as in a run, by the step's rows
    runs: Sequence[Run[A]]


def build_batch(
    runs: Sequence[Run[A]], kernels: Kernels, group_size: int, static: torch.Tensor | None = None
) -> Batch[A]:
    """With a `static` buffer, the runs must be one token each. The tables are then padded to one
    of a few sizes and written there, so that steps of one size have the same addresses.
    Only the GPU kernels pass over that padding."""
    query_block_tokens = kernels.query_block_tokens(
        group_size, max(len(run.token_ids) for run in runs)
    )
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    query_blocks: list[int] = []
    pages: list[int] = []
    groups: dict[A, list[int]] = {}
    given: list[tuple[int, torch.Tensor]] = []
    for run in runs:
        row, length = len(token_ids), len(run.token_ids)
        for done in range(0, length, query_block_tokens):
            query_blocks += (
                row + done,
                min(query_block_tokens, length - done),
                run.start + done,
                len(pages),
            )
        span = range(run.start, run.start + length)
        token_ids += run.token_ids
        positions += span
        slots += [run.pages[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS for p in span]
        pages += run.pages
        given += [(row + index, embeddings) for index, embeddings in run.given]
        if run.adapter is not None:
            groups.setdefault(run.adapter, []).extend(range(row, row + length))

    rows, segments, segment_rows = _cut_into_segments(groups, kernels)
    if static is not None:
        size = _bucket(len(runs))
        for table, filler in ((token_ids, 0), (positions, 0), (slots, NO_SLOT), (rows, 0)):
            table += [filler] * (size - len(table))
        query_blocks += [0] * (4 * size - len(query_blocks))
        if num_segments := len(segments) // 3:
            segments += [0, 0, segments[-1]] * (_bucket(num_segments) - num_segments)

    sent = _send(
        kernels.device,
        static,
        token_ids=token_ids,
        positions=positions,
        slots=slots,
        query_blocks=query_blocks,
        rows=rows,
        segments=segments,
        pages=pages,
    )
    attention = AttentionBatch(
        sent["positions"],
        sent["slots"],
        sent["query_blocks"].view(-1, 4),
        sent["pages"],
        query_block_tokens,
    )
    lora = _lora_batch(groups, sent, segment_rows) if groups else None
    return Batch(sent["token_ids"], attention, lora, groups, given, runs)


def build_lora_batch(groups: Mapping[A, list[int]], kernels: Kernels) -> LoraBatch:
    """For rows other than a whole step's, such as those that the head sees."""
    rows, segments, segment_rows = _cut_into_segments(groups, kernels)
    return _lora_batch(
        groups, _send(kernels.device, None, rows=rows, segments=segments), segment_rows
    )


def _cut_into_segments(
    groups: Mapping[A, list[int]], kernels: Kernels
) -> tuple[list[int], list[int], int]:
    segment_rows = kernels.segment_rows(max(map(len, groups.values()), default=0))
    rows: list[int] = []
    segments: list[int] = []
    for adapter, group in groups.items():
        address = adapter.placed.table.data_ptr()
        for done in range(0, len(group), segment_rows):
            segments += (len(rows) + done, min(segment_rows, len(group) - done), address)
        rows += group
    return rows, segments, segment_rows


def _lora_batch(
    groups: Mapping[A, list[int]], sent: dict[str, torch.Tensor], segment_rows: int
) -> LoraBatch:
    max_blocks = max(1, *(adapter.placed.max_blocks for adapter in groups))
    tables = tuple(adapter.placed.table for adapter in groups)
    return LoraBatch(sent["rows"], sent["segments"].view(-1, 3), segment_rows, max_blocks, tables)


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
