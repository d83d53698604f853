"""What a sample and a reading share: a sequence, and the runs that compute its tokens."""

from abc import ABC, abstractmethod

from loraplex.engine.outputs import Output
from loraplex.engine.resident_adapters import ResidentAdapters, needs_of
from loraplex.inputs.pictures import spans_within
from loraplex.inputs.prepared import PreparedRequest
from loraplex.kernels.batching import Run
from loraplex.kernels.layout import PAGE_TOKENS
from loraplex.layers.adaptation import DeviceAdapter
from loraplex.runner.step import Work
from loraplex.scheduling.fairness import Tenant
from loraplex.scheduling.prefixes import PrefixKeys
from loraplex.scheduling.scheduler import ScheduledTokens, Sequence


class Computation(ABC):
    def __init__(self, prepared: PreparedRequest, index: int, tenant: Tenant) -> None:
        request, self.prepared = prepared.request, prepared
        self.sequence = Sequence(
            list(prepared.prompt), needs_of(prepared.selection), request, request.stream, tenant
        )
        self.sequence.pictures = prepared.pictures
        self.sequence.lane = min(prepared.adapter_names, default="") if request.tenant else ""
        self.finished = False
        self._index = index
        self._digest = prepared.selection.digest if prepared.selection else ""
        self._held: list[Run[DeviceAdapter]] = []  # because that keeps their mixes alive

    @property
    def num_generated(self) -> int:
        return len(self.sequence.token_ids) - len(self.prepared.prompt)

    @property
    def num_cached(self) -> int:
        return max(0, (self.sequence.num_cached or 0) - self.prepared.num_virtual)

    @abstractmethod
    def works(self, item: ScheduledTokens, residents: ResidentAdapters) -> list[Work]:
        """Returns what the runner must compute for the scheduled tokens."""

    @abstractmethod
    def advance(self, works: list[Work], draft: tuple[int, ...]) -> int:
        """Takes the results of its collected works. Returns how many draft tokens were right."""

    @abstractmethod
    def take_output(self) -> Output: ...

    def _blank_output(self) -> Output:
        version = self.prepared.selection.version if self.prepared.selection else ""
        count = self.prepared.num_input_tokens
        return Output(self._index, count, self._digest, adapter_version=version)

    def _use_prefix_cache(self) -> None:
        prepared = self.prepared
        marks = [(0, prepared.params.cache_salt), *prepared.picture_marks]
        marks += prepared.selection.marks(prepared.active_from) if prepared.selection else []
        self.sequence.keys = PrefixKeys(PAGE_TOKENS, marks)

    def _runs(self, item: ScheduledTokens, residents: ResidentAdapters) -> list[Run[DeviceAdapter]]:
        """That is one run, or two if an activated LoRA begins among the tokens."""
        prepared, first = self.prepared, item.start
        selection, active_from = prepared.selection, prepared.active_from
        if prepared.prefix is not None:
            first = max(first, prepared.num_virtual)
        switch = item.end if active_from is None else min(max(active_from, first), item.end)
        self._held = []
        for start, end, active in ((first, switch, False), (switch, item.end, True)):
            if start < end:
                pages = item.adapter_pages
                adapter = residents.get(selection, pages, active=active) if selection else None
                run = self._run(self.sequence.token_ids[start:end], start, item, adapter)
                if prepared.prefix is not None and (item.start < first or not prepared.num_virtual):
                    run = run._replace(
                        prefix=prepared.prefix[item.start if prepared.num_virtual else 0 :]
                    )
                self._held.append(run)
        return self._held

    def _run(
        self, token_ids: list[int], start: int, item: ScheduledTokens, adapter: DeviceAdapter | None
    ) -> Run[DeviceAdapter]:
        prepared, end = self.prepared, start + len(token_ids)
        run = Run(token_ids, start, item.pages, adapter, state=self.sequence.state)
        if not prepared.given and not prepared.pictures:
            return run
        types = prepared.read.types if prepared.read else ()
        return run._replace(
            given=spans_within(prepared.given, start, end),
            pictures=prepared.pictures if prepared.picture_marks else (),
            coordinates=prepared.coordinates.between(start, end),
            token_types=[0] * prepared.num_virtual + [*types] if types else (),
            source_length=prepared.source_length,
        )
