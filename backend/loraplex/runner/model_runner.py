"""One device's model and pool: from a step's runs to logits."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from loraplex.kernels.batching import Run
from loraplex.kernels.cpu.backend import CpuKernels
from loraplex.kernels.layout import PAGE_TOKENS
from loraplex.kernels.tiling import tile_adapter
from loraplex.layers.adaptation import Adaptation, DeviceAdapter, Feature, TableEdit, mix_adapters
from loraplex.models.protocol import Replayable
from loraplex.runner.cpu_programs import CpuPrograms
from loraplex.runner.cuda_graphs import DecodeGraphs, replay_fault
from loraplex.runner.prefixes import store_prefixes
from loraplex.runner.rank import Rank
from loraplex.runner.side_stream import SideStream
from loraplex.runtime.errors import StoppedError

log = logging.getLogger(__name__)

Runs = Sequence[Run[DeviceAdapter]]
LogitRows = Sequence[list[int]]  # rows of a step. Those of a group have the same LM head matrix
UseLogits = Callable[[int, torch.Tensor], None]  # gets a group's index and its logits


class ModelRunner:
    """Under tensor parallelism each rank has one, and the first rank's leads the others."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.pool = pool = rank.pool
        self.num_pages = len(pool.pages)
        self.graphs: DecodeGraphs | None = None
        is_alone = rank.group.size == 1
        self._programs = None
        if is_alone and isinstance(rank.kernels, CpuKernels) and isinstance(rank.model, Replayable):
            self._programs = CpuPrograms(rank.model, rank.kernels, pool)
        self.side_stream = SideStream() if pool.pages.is_cuda and is_alone else None

    def adopt(self, shards: Sequence[Adaptation]) -> Adaptation:
        """Gives each rank its shard of an adapter, to keep for as long as the result lives.

        Unlike the other methods, it may be called from any thread.
        """
        (own,) = shards
        if self.side_stream:
            with contextlib.suppress(RuntimeError):  # without pinned memory a copy is only slower
                return replace(own, tiled=own.tiled.pinned(self.pool.pages.device))
        return own

    def place(self, adaptation: Adaptation, pages: Sequence[int]) -> DeviceAdapter:
        """Copies an adapter into those pages of the pool."""
        return adaptation.place(self.pool, pages)

    def place_ahead(self, adaptation: Adaptation, pages: Sequence[int]) -> DeviceAdapter:
        """As `place`, for an adapter that is not used before the next `between_steps`."""
        if self.side_stream is None:
            return self.place(adaptation, pages)
        return adaptation.place(self.pool, pages, self.side_stream.copying)

    def mix_adapters(self, terms: Sequence[tuple[DeviceAdapter, float]]) -> DeviceAdapter:
        return mix_adapters(terms)

    @torch.inference_mode()
    def run(self, runs: Runs, groups: LogitRows, use: UseLogits) -> torch.Tensor:
        """Queues the forward pass, and then hands `use` the logits of one group at a time.

        Returns the hidden states of all rows, which the next step may overwrite.
        """
        store_prefixes(self.rank, runs)
        hidden = self._forward(runs)
        adapters = [run.adapter for run in runs for _ in run.token_ids]
        lm_head = self.rank.model.lm_head
        for index, rows in enumerate(groups):
            some = hidden if len(rows) == len(hidden) else hidden[rows]
            use(index, lm_head.logits(some, [adapters[row] for row in rows], self.pool))
        return hidden

    def _forward(self, runs: Runs) -> torch.Tensor:
        """Replays a CUDA graph or a CPU program if it can, and otherwise calls the model."""
        if self.graphs is not None and self.graphs.can_run(runs):
            return self.graphs.forward(runs)
        batch = self.rank.batch(runs)
        x = self.rank.model.embedding.forward(batch)
        if self._programs and self._programs.can_run(batch):
            return self._programs.forward(x, batch)
        return self.rank.model.forward(x, batch, self.pool)

    @torch.inference_mode()
    def warm_up(self, use: UseLogits) -> None:
        """Compiles every variant of every kernel on a GPU, so that no request waits for that.

        Every rank calls it at once. It scribbles on the first pages, so the pool must be empty.
        """
        rank = self.rank
        if rank.kernels.device.type != "cuda":
            return
        can_capture = rank.group.can_capture and rank.model.can_capture(Feature.PROJECTIONS)
        rank.kernels.joins_lora &= can_capture  # since a replay is how that is checked
        if rank.kernels.joins_lora:
            self._check_joined_lora(use)
        self.launch_every_variant(use)
        if can_capture:
            if fault := replay_fault(rank):
                log.warning("CUDA graphs are off, so decoding is slower: %s", fault)
            if not rank.group.sum(
                torch.tensor([float(bool(fault))]).to(rank.kernels.device)
            ).item():
                self.graphs = DecodeGraphs(rank)

    def _check_joined_lora(self, use: UseLogits) -> None:
        try:
            self.launch_every_variant(use)
            fault = replay_fault(self.rank)
        except Exception as error:  # as from Triton-lang's compiler
            fault = repr(error)
        if fault:
            log.warning("joined-lora is off, so adapters decode more slowly: %s", fault)
            self.rank.kernels.joins_lora = False

    def launch_every_variant(self, use: UseLogits) -> None:
        """`use` sees the logits of the base model's head."""
        spec, kernels = self.rank.spec, self.rank.kernels
        # With no tiles, every kernel is launched and finds nothing to do.
        empty = tile_adapter({}, len(spec.targets), self.pool.page)
        plain = Adaptation(empty, Feature.PROJECTIONS, spec.vocab_size)
        cases = [plain, replace(plain, features=~Feature(0))]
        # An adapter's own head may have any width. Multiples of 16 are compiled apart.
        for width in (16, 17):
            weight = torch.zeros(width, self.rank.model.lm_head.linear.in_features)
            bias = torch.zeros(width, dtype=kernels.dtype) if spec.head_has_bias else None
            head = TableEdit(kernels.pack(weight), bias=bias)
            cases.append(Adaptation(empty, Feature.HEAD, width, head=head))
        for adaptation in cases:
            adapter = adaptation.place(self.pool, [])
            for lengths in kernels.warm_up_steps:
                pages = [0] * -(-max(lengths) // PAGE_TOKENS) * len(spec.kv_groups.windows)
                runs = [Run([0] * n, 0, pages, adapter, state={}) for n in lengths]
                if spec.kind == "encoder-decoder":
                    runs = [
                        own._replace(token_ids=[0, *own.token_ids], source_length=1) for own in runs
                    ]
                rows = list(range(len(runs)))
                ModelRunner.run(self, runs, [rows], (lambda *_: None) if adaptation.head else use)

    def describe(self) -> list[dict[str, object]]:
        """Each rank's process and device, and the base weights that it holds."""
        device, size = self.rank.kernels.device, self.rank.weight_bytes
        return [{"pid": os.getpid(), "device": str(device), "weight_bytes": size}]

    def between_steps(self) -> None:
        """Finishes any early uploads. Raises StoppedError if no step can ever run again."""
        if self.side_stream:
            self.side_stream.join()

    def require_device(self) -> None:
        """Some faults spoil a GPU's context for good, and then every call raises."""
        try:
            torch.zeros(1, device=self.pool.pages.device).item()
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
        except RuntimeError as error:
            raise StoppedError(f"the engine has stopped: {error}") from None

    def close(self) -> None:
        """Ends the other ranks."""
