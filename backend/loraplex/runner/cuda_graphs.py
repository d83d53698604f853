"""Replays decode steps as CUDA graphs. Launching their kernels takes longer than running them."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from loraplex.kernels.batching import Batch, Run, static_size
from loraplex.kernels.layout import PAGE_TOKENS, Pool
from loraplex.kernels.probe import TOLERANCE, relative_error
from loraplex.kernels.tiling import LoraWeights, tile_adapter
from loraplex.layers.adaptation import Adaptation, DeviceAdapter, Feature, features_of
from loraplex.runner.graph_cache import Captured, GraphCache
from loraplex.runner.rank import Rank

_MAX_ROWS = 256
# The graphs may take this much of a GPU. The driver allocates in lumps, so each counts for a least.
_MEMORY_SHARE, _LEAST_BYTES = 0.02, 2**20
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
        self._graphs = GraphCache(int(_MEMORY_SHARE * torch.cuda.mem_get_info()[1]))
        self._stream = torch.cuda.Stream()
        self._memory = torch.cuda.graph_pool_handle()  # shared, since one replays at a time

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self._graphs.clear()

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
        if captured := self._graphs.get(shape := _shape(batch)):
            captured.graph.replay()
            return captured.output[: len(runs)]

        # The step runs on the capturing stream first, so that nothing is set up during capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            hidden = model.forward(x, batch, rank.pool)
            graph, before = torch.cuda.CUDAGraph(), _driver_bytes()
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                output = model.forward(x, batch, rank.pool)
            finally:
                graph.capture_end()
            size = output.nbytes + max(_LEAST_BYTES, _driver_bytes() - before)
            self._graphs.put(shape, Captured(graph, output, size))
        torch.cuda.current_stream().wait_stream(self._stream)
        return hidden[: len(runs)]


def replay_fault(rank: Rank) -> str | None:
    """Captures one mixed batch and replays another. Says how that differs from the plain way."""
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
    features = Feature.PROJECTIONS | Feature(Feature.EXPERTS * bool(spec.experts))
    adaptation = Adaptation(tiled, features, spec.vocab_size)
    adapter = adaptation.place(pool, range(lists.numel(), len(pool.pages)))
    pages = list(enumerate(lists.tolist()))
    first, second = (
        [Run([i + shift], 0, own, adapter if i % 2 == shift else None) for i, own in pages]
        for shift in (0, 1)
    )
    batch = rank.batch(second)
    joins, kernels.joins_lora = kernels.joins_lora, False
    expected = rank.model.forward(rank.model.embedding.forward(batch), batch, pool).cpu()
    kernels.joins_lora = joins
    graphs = DecodeGraphs(replace(rank, pool=pool))
    try:
        graphs.forward(first)
        error = relative_error(graphs.forward(second), expected)
    except RuntimeError as failure:
        return str(failure)
    return f"a replay was out by {error:.2g}" if error > TOLERANCE[kernels.dtype] else None


def _driver_bytes() -> int:
    """In use outside torch's allocator, whose blocks the graphs share."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def _shape(batch: Batch[DeviceAdapter]) -> tuple[int, ...]:
    """All that a step's launches depend on, besides the contents of its tables."""
    lora = batch.lora
    adapted = (len(lora.segments), lora.segment_rows, lora.max_blocks) if lora else ()
    return (len(batch.token_ids), features_of(batch.groups), batch.coordinates is None, *adapted)
