"""The first rank, which has the workers do to their shards whatever the engine does to its own."""

import itertools
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from loraplex.distributed.link import Forget, Loaded, Mix, Place, Step
from loraplex.distributed.workers import Workers
from loraplex.layers.adaptation import Adaptation, DeviceAdapter
from loraplex.runner.model_runner import LogitRows, ModelRunner, Runs, UseLogits
from loraplex.runner.rank import Rank


class _Handle:
    """Lives as long as the state that holds it, to which no weak reference can be made."""


class Leader(ModelRunner):
    """There is one page table for all ranks, so a page has the same use on each."""

    def __init__(self, rank: Rank, workers: Workers) -> None:
        super().__init__(rank)
        self._workers = workers
        self._reports: list[Loaded] = workers.reports()
        self.num_pages = min(self.num_pages, *(report.num_pages for report in self._reports))
        self._keys: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count()
        self._unsent: deque[Place | Mix | Forget | Step] = deque()  # any thread may append

    def adopt(self, shards: Sequence[Adaptation]) -> Adaptation:
        own = replace(shards[0], least_pages=max(shard.num_pages for shard in shards))
        self._workers.deliver(self._name(own), list(shards[1:]))
        return own

    def place(self, adaptation: Adaptation, pages: Sequence[int]) -> DeviceAdapter:
        placed = super().place(adaptation, pages)
        self._unsent.append(Place(self._name(placed), self._keys[adaptation], tuple(pages)))
        return placed

    def mix_adapters(self, terms: Sequence[tuple[DeviceAdapter, float]]) -> DeviceAdapter:
        mixed = super().mix_adapters(terms)
        keyed = [(self._keys[part], weight) for part, weight in terms]
        self._unsent.append(Mix(self._name(mixed), keyed))
        return mixed

    def run(self, runs: Runs, groups: LogitRows, use: UseLogits) -> torch.Tensor:
        faults: list[Exception] = []

        def use_or_note(index: int, logits: torch.Tensor) -> None:
            try:
                use(index, logits)
            except Exception as error:  # the workers are waiting in the next group's sum
                faults.append(error)

        keys = [None if run.adapter is None else self._keys[run.adapter] for run in runs]
        states = [self._state_key(run.state) for run in runs]
        bare = [run._replace(adapter=None, state=None) for run in runs]
        self._unsent.append(Step(bare, keys, states, groups))
        with self._workers.in_step():
            self._flush()
            hidden = super().run(runs, groups, use_or_note)
        if faults:
            raise faults[0]
        return hidden

    def warm_up(self, use: UseLogits) -> None:
        with self._workers.in_step():
            super().warm_up(use)

    def describe(self) -> list[dict[str, object]]:
        return [*super().describe(), *(report.description for report in self._reports)]

    def between_steps(self) -> None:
        with self._workers.in_step():
            self._flush()

    def close(self) -> None:
        if self.graphs is not None:
            self.graphs.clear()  # NCCL cannot let go while a graph holds one of its sums
        self._workers.close()

    def _state_key(self, state: dict[str, Any] | None) -> int | None:
        """Each rank keeps its own part of a sequence's state."""
        if state is None or not self.rank.spec.state:
            return None
        if "handle" not in state:
            self._name(state.setdefault("handle", _Handle()))
        return self._keys[state["handle"]]

    def _name(self, ours: Adaptation | DeviceAdapter | _Handle) -> int:
        """The workers keep their counterparts for exactly as long as we keep ours."""
        key = self._keys[ours] = next(self._counter)
        weakref.finalize(ours, self._unsent.append, Forget(key))
        return key

    def _flush(self) -> None:
        if messages := [self._unsent.popleft() for _ in range(len(self._unsent))]:
            self._workers.tell(messages)
