"""Keeps a step that raises from failing more requests than it must."""

import logging
from collections.abc import Callable, Sequence

from loraplex.runner.model_runner import ModelRunner
from loraplex.runner.step import Result
from loraplex.runtime.errors import StoppedError
from loraplex.scheduling.scheduler import ScheduledBatch, ScheduledTokens, Scheduler

log = logging.getLogger(__name__)

Pieces = Sequence[ScheduledTokens]
# A piece's results, or its own error, or none if it must be computed again from its start.
Outcome = list[Result] | Exception | None


def compute(
    plan: ScheduledBatch,
    run: Callable[[Pieces], list[list[Result]]],
    scheduler: Scheduler,
    forward: ModelRunner,
) -> Sequence[Outcome]:
    """If they fail together, each is run alone. That also needs the least memory."""

    def attempt(some: Pieces) -> Sequence[Outcome]:
        try:
            return run(some)
        except StoppedError:
            raise
        except Exception as error:
            forward.require_device()
            log.exception("a step of %d sequences failed", len(some))
            # Without its traceback, which would hold on to the step's tensors.
            return [error.with_traceback(None)] * len(some)

    pieces = plan.pieces
    outcomes = attempt(pieces)
    if not isinstance(outcomes[0], Exception):
        return outcomes
    alone: list[Outcome] = []
    unwritten: set[int] = set()  # a later piece may have been counting on these pages
    for piece in pieces:
        if not unwritten.isdisjoint(piece.pages):
            alone.append(None)
        else:
            alone += attempt([piece]) if len(pieces) > 1 else outcomes
        if not isinstance(alone[-1], list):
            unwritten.update(scheduler.distrust(piece))
    for sequence in plan.early:  # they have no piece yet, but have taken their cached pages
        if not unwritten.isdisjoint(sequence.pages):
            scheduler.preempt(sequence)
    return alone
