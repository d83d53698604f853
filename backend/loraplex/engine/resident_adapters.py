"""The adapters whose weights are in the pool, and mixes of them."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

from loraplex.adapters.cache.host_cache import HostCache
from loraplex.adapters.peft.reader import Adapter
from loraplex.adapters.selection import Selection
from loraplex.layers.adaptation import DeviceAdapter
from loraplex.runner.model_runner import ModelRunner
from loraplex.scheduling.pages import AdapterNeed


def needs_of(selection: Selection | None) -> tuple[AdapterNeed, ...]:
    if selection is None:
        return ()
    return tuple(
        AdapterNeed(
            adapter.digest, adapter.adaptation.num_pages, adapter.digest in selection.pinned
        )
        for adapter, _ in selection.terms
    )


class ResidentAdapters:
    """The scheduler says whose pages are whose. This fills them, when a step first needs them."""

    def __init__(self, runner: ModelRunner, cache: HostCache) -> None:
        self._runner, self._cache = runner, cache
        # A pool in host memory holds an adapter's only copy.
        self._moves = runner.pool.pages.is_cpu and runner.rank.group.size == 1
        self._moved: dict[str, Adapter] = {}
        self._placed: dict[str, DeviceAdapter] = {}  # by digest
        # A mix lives for as long as a sample holds on to it.
        self._mixes: WeakValueDictionary[object, DeviceAdapter] = WeakValueDictionary()

    def __contains__(self, digest: object) -> bool:
        return digest in self._placed

    def forget(self, digest: str) -> None:
        """Call it before anything is written to the pages that the adapter has lost."""
        self._placed.pop(digest, None)
        if (adapter := self._moved.pop(digest, None)) and self._cache.take_back(adapter):
            adapter.adaptation.tiled.move_out()

    def get(
        self, selection: Selection, pages: Sequence[Sequence[int]], *, active: bool = True
    ) -> DeviceAdapter:
        """Unless `active`, the deltas are left out, as before an activated LoRA's invocation."""
        terms = tuple(
            (self._place(adapter, own), weight * active)
            for (adapter, weight), own in zip(selection.terms, pages, strict=True)
        )
        if selection.is_plain and active:
            return terms[0][0]
        if (mixed := self._mixes.get(terms)) is None:
            mixed = self._mixes[terms] = self._runner.mix_adapters(terms)
        return mixed

    def place_ahead(self, selection: Selection, pages: Sequence[Sequence[int]]) -> None:
        for (adapter, _), own in zip(selection.terms, pages, strict=True):
            if adapter.digest not in self._placed:
                self._placed[adapter.digest] = self._runner.place_ahead(adapter.adaptation, own)

    def _place(self, adapter: Adapter, pages: Sequence[int]) -> DeviceAdapter:
        if adapter.digest not in self._placed:
            self._placed[adapter.digest] = self._runner.place(adapter.adaptation, pages)
            if self._moves:
                (tiled := adapter.adaptation.tiled).move_into(self._runner.pool, pages)
                self._moved[adapter.digest] = adapter
                self._cache.lend(adapter, len(tiled.pages) * tiled.page_bytes)
        return self._placed[adapter.digest]
