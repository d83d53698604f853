"""Keeps a step that raises from failing more requests than it must."""

import logging
from collections.abc import Callable, Sequence

from loraplex.runner.model_runner import ModelRunner
from loraplex.runner.step import Work
from loraplex.runtime.errors import StoppedError
from loraplex.scheduling.scheduler import ScheduledBatch, ScheduledTokens, Scheduler

log = logging.getLogger(__name__)

Items = Sequence[ScheduledTokens]
# An item's collected works, or its own error, or None if its sequence must be computed again.
Outcome = list[Work] | Exception | None


def run_isolating_faults(
    batch: ScheduledBatch,
    run: Callable[[Items], list[list[Work]]],
    scheduler: Scheduler,
    runner: ModelRunner,
) -> Sequence[Outcome]:
    """Runs the batch. If that raises, runs each item alone, which also needs the least memory."""

    def attempt(some: Items) -> Sequence[Outcome]:
        try:
            return run(some)
        except StoppedError:
            raise
        except Exception as error:
            runner.require_device()
            log.exception("a step of %d sequences failed", len(some))
            # Without its traceback, which would hold on to the step's tensors.
            return [error.with_traceback(None)] * len(some)

    items = batch.items
    outcomes = attempt(items)
    if not isinstance(outcomes[0], Exception):
        return outcomes
    alone: list[Outcome] = []
    unwritten: set[int] = set()  # a later item may have been counting on these pages
    for item in items:
        if not unwritten.isdisjoint(item.pages):
            alone.append(None)
        else:
            alone += attempt([item]) if len(items) > 1 else outcomes
        if not isinstance(alone[-1], list):
            unwritten.update(scheduler.distrust(item))
    for sequence in batch.early:  # they have no item yet, but have taken their cached pages
        if not unwritten.isdisjoint(sequence.pages):
            scheduler.preempt(sequence)
    return alone
