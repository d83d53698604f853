"""A scheduler with no model. Its pages hold four tokens."""

from loraplex.scheduling.admission import Admission
from loraplex.scheduling.pages import PageTable
from loraplex.scheduling.scheduler import Scheduler, Sequence


def make(pages=100, budget=100, **rules):
    return Scheduler(PageTable(pages), 4, budget, Admission(**rules))


def add(scheduler, length, *adapters, **fields):
    sequence = Sequence([0] * length, adapters, **fields)
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    """Schedules, and gives a new token to each sequence that has caught up."""
    plan = scheduler.schedule()
    for piece in plan.pieces:
        if piece.end == len(piece.sequence.token_ids):
            piece.sequence.token_ids.append(0)
    return plan


def spans(plan):
    return [piece[:3] for piece in plan.pieces]
