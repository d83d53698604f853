"""Builds a step's tables on the host, and sends them to the device in one copy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import (
    NO_SLOT,
    PAGE_TOKENS,
    QUERY_BLOCK_SIZE,
    SEGMENT_SIZE,
    AttentionBatch,
    LoraBatch,
)
from loraplex.kernels.memory import for_upload
from loraplex.kernels.tiling import PlacedAdapter


class Resident(Protocol):
    """An adapter in the pool."""

    @property
    def placed(self) -> PlacedAdapter: ...


A = TypeVar("A", bound=Resident)
Windows = Sequence[int | None]  # of each group of layers
AXES = 3  # of a position that says where in a picture a token is


class Run(NamedTuple, Generic[A]):
    """Consecutive tokens of one sequence, which take consecutive rows of the step."""

    token_ids: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[int]  # for each PAGE_TOKENS positions, one of each group
    adapter: A | None
    # Embeddings that are given, not looked up: the index of the first token, and the rows.
    given: Sequence[tuple[int, torch.Tensor]] = ()
    # Where a model may keep what it needs of the sequence besides its pages.
    state: dict[str, Any] | None = None
    # The positions of each picture whose tokens see each other. A step never ends inside one.
    pictures: Sequence[range] = ()
    # Each token's position on each of the AXES, if that is not simply its place in the sequence.
    coordinates: Sequence[Sequence[int]] = ()
    # Keys and values that come before the tokens, as [positions, layers, 2, KV heads, head_dim].
    # In pages they take the positions just before `start`.
    prefix: torch.Tensor | None = None
    token_types: Sequence[int] = ()  # for an encoder: which text of a pair each token is of
    source_length: int = 0  # the first tokens of the sequence, which are for the model's encoder
    # Its one token, if that is still on the device. Then all of the step's runs have one.
    queued_token: torch.Tensor | None = None


@dataclass(frozen=True)
class Batch(Generic[A]):
    """All that a forward pass needs to know of its step."""

    token_ids: torch.Tensor
    attention: AttentionBatch
    lora: LoraBatch | None
    groups: Mapping[A, list[int]]  # the rows of each adapter
    given: Sequence[tuple[int, torch.Tensor]]  # as in a run, by the step's rows
    runs: Sequence[Run[A]]
    coordinates: torch.Tensor | None  # [tokens, AXES], if any run has them


def build_batch(
    runs: Sequence[Run[A]],
    kernels: Kernels,
    group_size: int,
    static: torch.Tensor | None = None,
    windows: Windows = (None,),
) -> Batch[A]:
    """With a `static` buffer, the runs must be one token each. The tables are then padded to one
    of a few sizes and written there, so that steps of one size have the same addresses.
    Only the GPU kernels pass over that padding."""
    block_tokens = kernels.query_block_tokens(group_size, max(len(run.token_ids) for run in runs))
    token_ids: list[int] = []
    positions: list[int] = []
    groups: dict[A, list[int]] = {}
    given: list[tuple[int, torch.Tensor]] = []
    for run in runs:
        row, length = len(token_ids), len(run.token_ids)
        token_ids += run.token_ids
        positions += range(run.start, run.start + length)
        given += [(row + index, embeddings) for index, embeddings in run.given]
        if run.adapter is not None:
            groups.setdefault(run.adapter, []).extend(range(row, row + length))

    padding = 0 if static is None else _bucket(len(runs)) - len(runs)
    token_ids += [0] * padding
    positions += [0] * padding
    coordinates: list[int] = []
    if any(run.coordinates for run in runs):
        coordinates = [x for run in runs for point in coordinates_of(run) for x in point]
        coordinates += [0] * AXES * padding
    adapted, segment_rows = _cut_into_segments(groups, len(token_ids), kernels)
    if static is not None:
        adapted["rows"] += [0] * (len(token_ids) - len(adapted["rows"]))
        if count := len(adapted["segments"]) // SEGMENT_SIZE:
            adapted["segments"] += [0, 0, *adapted["segments"][-2:]] * (_bucket(count) - count)

    sent = _send(
        kernels.device,
        static,
        token_ids=token_ids,
        positions=positions,
        coordinates=coordinates,
        **adapted,
        **_locate(runs, windows, block_tokens, padding),
    )
    if queued := [run.queued_token for run in runs if run.queued_token is not None]:
        sent["token_ids"][: len(runs)] = torch.stack(queued)
    attention = AttentionBatch(
        sent["positions"],
        sent["slots"].view(len(windows), -1),
        sent["query_blocks"].view(len(windows), -1, QUERY_BLOCK_SIZE),
        sent["pages"],
        block_tokens,
    )
    lora = _lora_batch(groups, sent, segment_rows) if groups else None
    points = sent["coordinates"].view(-1, AXES) if coordinates else None
    return Batch(sent["token_ids"], attention, lora, groups, given, runs, points)


def coordinates_of(run: Run[A]) -> Sequence[Sequence[int]]:
    span = range(run.start, run.start + len(run.token_ids))
    return run.coordinates or [(position,) * AXES for position in span]


def _locate(
    runs: Sequence[Run[A]], windows: Windows, block_tokens: int, padding: int
) -> dict[str, list[int]]:
    """The tables of an AttentionBatch. The one whose length varies is last."""
    slots: list[int] = []
    query_blocks: list[int] = []
    pages: list[int] = []
    for group, window in enumerate(windows):
        row = 0
        for run in runs:
            start, end = run.start, run.start + len(run.token_ids)
            first = max(0, start + 1 - window) // PAGE_TOKENS if window else 0
            origin = len(pages) - first
            seen = max([end, *(own.stop for own in run.pictures if own.start < end)])
            last = -(-seen // PAGE_TOKENS)
            pages += run.pages[first * len(windows) + group : last * len(windows) : len(windows)]
            for low, high, picture_end in _stretches(start, end, run.pictures):
                for at in range(low, high, block_tokens):
                    length = min(block_tokens, high - at)
                    query_blocks += (row + at - start, length, at, origin, picture_end)
            slots += [
                pages[origin + p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS
                for p in range(start, end)
            ]
            row += end - start
        slots += [NO_SLOT] * padding
        query_blocks += [0] * QUERY_BLOCK_SIZE * padding
    return {"slots": slots, "query_blocks": query_blocks, "pages": pages}


def _stretches(start: int, end: int, pictures: Sequence[range]) -> Iterator[tuple[int, int, int]]:
    """Cuts [start, end) at the pictures' edges. A stretch in a picture comes with its end."""
    for picture in pictures:
        if picture.start < end and start < picture.stop:
            yield start, picture.start, 0
            yield max(start, picture.start), min(end, picture.stop), picture.stop
            start = picture.stop
    yield start, end, 0


def build_lora_batch(groups: Mapping[A, list[int]], num_rows: int, kernels: Kernels) -> LoraBatch:
    """For rows other than a whole step's, such as those that the head sees."""
    tables, segment_rows = _cut_into_segments(groups, num_rows, kernels)
    return _lora_batch(groups, _send(kernels.device, None, **tables), segment_rows)


def _cut_into_segments(
    groups: Mapping[A, list[int]], num_rows: int, kernels: Kernels
) -> tuple[dict[str, list[int]], int]:
    segment_rows = kernels.segment_rows(max(map(len, groups.values()), default=0))
    rows: list[int] = []
    segments: list[int] = []
    owners = [0] * num_rows
    for adapter, group in groups.items():
        address, owner = adapter.placed.table.data_ptr(), 1 + len(segments) // SEGMENT_SIZE
        for done in range(0, len(group), segment_rows):
            segments += (len(rows) + done, min(segment_rows, len(group) - done), address, 0)
        for row in group:
            owners[row] = owner
        rows += group
    return {"rows": rows, "segments": segments, "owners": owners}, segment_rows


def _lora_batch(
    groups: Mapping[A, list[int]], sent: dict[str, torch.Tensor], segment_rows: int
) -> LoraBatch:
    max_blocks = max(1, *(adapter.placed.max_blocks for adapter in groups))
    tables = tuple(adapter.placed.table for adapter in groups)
    segments = sent["segments"].view(-1, SEGMENT_SIZE)
    return LoraBatch(sent["rows"], segments, segment_rows, max_blocks, tables, sent["owners"])


def static_size(num_rows: int, num_pages: int, num_groups: int = 1) -> int:
    """Entries that a static buffer needs, with one of padding for each of its nine tables."""
    each = 4 + AXES + SEGMENT_SIZE + num_groups * (1 + QUERY_BLOCK_SIZE)
    return each * _bucket(num_rows) + num_pages + 9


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
    host = for_upload(torch.from_numpy(np.array(flat, np.int64)), device)
    if static is None:
        buffer = host.to(device, non_blocking=True)
    else:
        buffer = static[: len(host)].copy_(host, non_blocking=True)
    return {name: buffer[span] for name, span in spans.items()}
