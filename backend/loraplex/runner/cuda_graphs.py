"""Replays decode steps as CUDA graphs. Launching their kernels takes longer than running them."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from loraplex.kernels.batching import Batch, Run, static_size
from loraplex.kernels.layout import PAGE_TOKENS, Pool
from loraplex.kernels.probe import TOLERANCE, relative_error
from loraplex.kernels.tiling import LoraWeights, tile_adapter
from loraplex.layers.adaptation import Adaptation, DeviceAdapter, Feature, features_of
from loraplex.runner.rank import Rank

log = logging.getLogger(__name__)

_MAX_ROWS = 256
_MAX_GRAPHS = 256
_PROBED_PROJECTIONS = 7  # a layer's worth


class DecodeGraphs:
    """One graph for each shape of step, captured when that shape is first met.

    Nothing of a request is baked in: kernels find pages and adapters through the static buffer.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        # Sequences may share pages, so their lists can be longer in all than the pool.
        windows, context = rank.spec.kv_groups.windows, rank.spec.context_length
        longest = sum((window or context) // PAGE_TOKENS + 2 for window in windows)
        size = static_size(_MAX_ROWS, _MAX_ROWS * min(len(rank.pool.pages), longest), len(windows))
        self._static = torch.zeros(size, dtype=torch.int64, device=rank.kernels.device)
        shape, kernels = (_MAX_ROWS, rank.spec.hidden_size), rank.kernels
        self._embeddings = torch.zeros(shape, dtype=kernels.dtype, device=kernels.device)
        self._graphs: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._stream = torch.cuda.Stream()
        self._memory = torch.cuda.graph_pool_handle()  # shared, since one replays at a time

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1][0].reset()

    def can_run(self, runs: Sequence[Run[DeviceAdapter]]) -> bool:
        return (
            len(runs) <= _MAX_ROWS
            and not any(len(run.token_ids) > 1 or run.given for run in runs)
            and self._rank.model.can_capture(features_of(r.adapter for r in runs if r.adapter))
        )

    def forward(self, runs: Sequence[Run[DeviceAdapter]]) -> torch.Tensor:
        """As Model.forward. The next step overwrites the result."""
        rank, model = self._rank, self._rank.model
        batch = rank.batch(runs, self._static)
        # Outside the graph, because an adapter's changes to the embedding are its own tensors.
        x = self._embeddings[: len(batch.token_ids)].copy_(model.embedding.forward(batch))
        if (shape := _shape(batch)) in self._graphs:
            graph, hidden = self._graphs[shape]
            graph.replay()
            return hidden[: len(runs)]

        # The step runs on the capturing stream first, so that nothing is set up during capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            hidden = model.forward(x, batch, rank.pool)
            if len(self._graphs) < _MAX_GRAPHS:
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    output = model.forward(x, batch, rank.pool)
                finally:
                    graph.capture_end()
                self._graphs[shape] = (graph, output)
        torch.cuda.current_stream().wait_stream(self._stream)
        return hidden[: len(runs)]


def replays_agree(rank: Rank) -> bool:
    """Captures one mixed batch and replays another. Warns unless that equals running it."""
    spec, kernels, page = rank.spec, rank.kernels, rank.pool.page
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return (torch.randn(shape, generator=generator) * shape[1] ** -0.5).to(kernels.dtype)

    weights = {
        p.target: rank.shard.cut_lora(
            p, LoraWeights(draw(2, p.in_features), draw(p.widths[0], 2), 1.0)
        )
        for p in spec.projections[:_PROBED_PROJECTIONS]
    }
    tiled = tile_adapter(weights, len(spec.targets), page)
    lists = torch.arange(4 * len(spec.kv_groups.windows)).view(4, -1)
    pool = Pool(page, lists.numel() + len(tiled.pages), kernels.device)
    adaptation = Adaptation(tiled, Feature.PROJECTIONS | Feature.EXPERTS, spec.vocab_size)
    adapter = adaptation.place(pool, range(lists.numel(), len(pool.pages)))
    pages = list(enumerate(lists.tolist()))
    first, second = (
        [Run([i + shift], 0, own, adapter if i % 2 == shift else None) for i, own in pages]
        for shift in (0, 1)
    )
    batch = rank.batch(second)
    expected = rank.model.forward(rank.model.embedding.forward(batch), batch, pool).cpu()
    graphs = DecodeGraphs(replace(rank, pool=pool))
    try:
        graphs.forward(first)
        error = relative_error(graphs.forward(second), expected)
    except RuntimeError as failure:
        log.warning("CUDA graphs are off, so decoding is slower: %s", failure)
        return False
    if error > TOLERANCE[kernels.dtype]:
        log.warning("CUDA graphs are off, so decoding is slower: a replay was out by %.2g", error)
    return error <= TOLERANCE[kernels.dtype]


def _shape(batch: Batch[DeviceAdapter]) -> tuple[int, ...]:
    """All that a step's launches depend on, besides the contents of its tables."""
    lora = batch.lora
    adapted = (len(lora.segments), lora.segment_rows, lora.max_blocks) if lora else ()
    return (len(batch.token_ids), features_of(batch.groups), batch.coordinates is None, *adapted)
