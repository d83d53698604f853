"""Queues the next decode step before this one's tokens have reached the host.

The GPU then works while the host reads results, makes text and schedules. The scheduler knows
nothing of it: if it goes on to choose the same tokens, their work is already under way. If not,
the step has only written past the end of a sequence, as a wrong draft does.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from loraplex.engine.computation import Computation
from loraplex.engine.sample import Sample
from loraplex.engine.step_faults import Items
from loraplex.kernels.batching import Run
from loraplex.runner.heads import NextToken
from loraplex.runner.model_runner import ModelRunner
from loraplex.runner.step import LaunchedStep, Work, launch
from loraplex.sampling.draw import Draw
from loraplex.sampling.params import SamplingParams
from loraplex.scheduling.scheduler import ScheduledTokens, Scheduler, Sequence

log = logging.getLogger(__name__)


class _Guess(NamedTuple):
    work: Work
    before: Any  # the NextToken that drew its token

    def fits(self, item: ScheduledTokens) -> bool:
        run, sequence = self.work.run, item.sequence
        is_next = (item.start, item.end) == (run.start, run.start + 1)
        # A preemption gives the sequence another state, and a step that failed another token.
        is_same = sequence.state is run.state
        return is_next and is_same and self.before.token_id == sequence.token_ids[-1]


class RunAhead:
    def __init__(
        self, runner: ModelRunner, scheduler: Scheduler, samples: Mapping[Sequence, Computation]
    ) -> None:
        self.is_on = False
        self.num_used = 0  # steps
        self._runner, self._scheduler, self._samples = runner, scheduler, samples
        self._guesses: dict[Sequence, _Guess] = {}
        self._steps: list[LaunchedStep] = []

    def turn_on(self) -> None:
        """Unless it changes a result. That scribbles on the first pages of the empty pool."""
        params = SamplingParams(temperature=0, logprobs=1)
        pages = range(len(self._runner.rank.spec.kv_groups.windows))
        first, ahead, plain = (NextToken(0, Draw(params, "", [1], 1, ())) for _ in range(3))
        steps = [launch(self._runner, [Work(Run([1], 0, pages, None), [first])])]
        run = Run([0], 1, pages, None, queued_token=first.queued_token)
        for step in [*steps, launch(self._runner, [Work(run, [ahead])])]:
            step.collect()
        launch(self._runner, [Work(Run([first.token_id or 0], 1, pages, None), [plain])]).collect()
        self.is_on = ahead.candidates == plain.candidates
        if not self.is_on:
            log.warning("run-ahead is off, so decoding is slower: it changed a result")

    def take(self, items: Items) -> tuple[dict[Sequence, list[Work]], list[LaunchedStep]]:
        """The items' works that are under way, and what to collect for them. Forgets the rest."""
        guesses, steps, self._guesses, self._steps = self._guesses, self._steps, {}, []
        found = ((item, guesses.get(item.sequence)) for item in items)
        works = {item.sequence: [own.work] for item, own in found if own and own.fits(item)}
        self.num_used += bool(works)
        return works, steps if works else []

    def launch_after(self, items: Items, works: list[list[Work]]) -> None:
        """Only if all that runs is those launched decodes, so that no prompt waits for it."""
        scheduler = self._scheduler
        if not self.is_on or scheduler.waiting or scheduler.held:
            return
        samples = [self._samples[item.sequence] for item in items]
        plain = [own for own in samples if isinstance(own, Sample) and own.can_run_ahead]
        is_decoding = all(own.num_generated and not own.sequence.num_pending for own in plain)
        if len(plain) < len(scheduler.running) or not is_decoding:
            return
        guesses = {}
        for sample, item, (*_, work) in zip(plain, items, works, strict=True):
            if (grown := scheduler.room_after(item)) is None:
                return
            if following := sample.work_after(grown, work):
                guesses[item.sequence] = _Guess(following, work.heads[-1])
        if guesses:
            self._steps = [launch(self._runner, [own.work for own in guesses.values()])]
            self._guesses = guesses
