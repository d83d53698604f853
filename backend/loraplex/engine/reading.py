"""A request that generates nothing: its prompt is classified or embedded."""

import torch

from loraplex.engine.computation import Computation
from loraplex.engine.outputs import Output
from loraplex.engine.resident_adapters import ResidentAdapters
from loraplex.inputs.prepared import PreparedRequest
from loraplex.models.readouts import Classifier
from loraplex.runner.heads import ReadStates
from loraplex.runner.step import Work
from loraplex.runtime.settings import Settings
from loraplex.scheduling.fairness import Tenant
from loraplex.scheduling.scheduler import ScheduledTokens


class Reading(Computation):
    def __init__(self, prepared: PreparedRequest, settings: Settings, tenant: Tenant) -> None:
        super().__init__(prepared, 0, tenant)
        assert prepared.readout is not None
        assert prepared.read is not None
        self._readout, self._read = prepared.readout, prepared.read
        first = prepared.num_virtual
        if not isinstance(self._readout, Classifier) and prepared.prefix is None:
            first = self._read.num_unpooled and first + self._read.num_unpooled
        self._rows = self._readout.rows(prepared.prompt, first)
        # A cached page has no hidden states, and only the last token is sure to be computed.
        if settings.prefix_cache == "on" and self._rows.start == len(prepared.prompt) - 1:
            self._use_prefix_cache()
        self._states: dict[int, torch.Tensor] = {}  # by the position of their first row
        self._results: list[list[list[float]]] = []

    def works(self, item: ScheduledTokens, residents: ResidentAdapters) -> list[Work]:
        (run,) = self._runs(item, residents)
        rows = range(max(run.start, self._rows.start), min(item.end, self._rows.stop))
        if not rows:
            return [Work(run)]
        # Those from a step that failed, or from before a preemption, are made again.
        self._states = {first: x for first, x in self._states.items() if first < rows.start}

        def use(hidden: torch.Tensor) -> list[torch.Tensor]:
            self._states[rows.start] = hidden.float()
            return self._conclude() if rows.stop == self._rows.stop else []

        return [Work(run, [ReadStates(range(rows.start - run.start, rows.stop - run.start), use)])]

    def advance(self, works: list[Work], draft: tuple[int, ...]) -> int:
        for head in works[0].heads:
            if isinstance(head, ReadStates) and head.results:
                self._results, self.finished, self._states = head.results, True, {}
        return 0

    def take_output(self) -> Output:
        output = self._blank_output()
        output.num_cached_tokens, output.finish_reason = self.num_cached, "stop"
        if isinstance(self._readout, Classifier):
            (output.logits, output.probs), output.labels = self._results, list(self._readout.labels)
            if self._readout.per_token:
                output.offsets = list(self._read.offsets) or [(0, 0)] * len(output.logits)
        else:
            ((output.embedding,),) = self._results
        return output

    def _conclude(self) -> list[torch.Tensor]:
        hidden, rows = torch.cat([*self._states.values()]), self._rows
        if isinstance(self._readout, Classifier):
            logits = self._readout(hidden, self.prepared.prompt[rows.start : rows.stop])
            return [logits, self._readout.probabilities(logits)]
        return [self._readout(hidden, rows, self.prepared.params.dimensions)[None]]
