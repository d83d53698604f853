"""A scheduler with no model. Its pages hold four tokens."""

from loraplex.scheduling.admission import Admission
from loraplex.scheduling.kv_layout import KvLayout
from loraplex.scheduling.pages import PageTable
from loraplex.scheduling.scheduler import Scheduler, Sequence
from loraplex.scheduling.shares import Shares


def make(pages=100, budget=100, shares=None, windows=(None,), **rules):
    layout = KvLayout(4, windows)
    return Scheduler(PageTable(pages), layout, budget, Admission(**rules), shares or Shares())


def add(scheduler, length, *adapters, **fields):
    sequence = Sequence([0] * length, adapters, **fields)
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    """Schedules, and gives a new token to each sequence that has caught up."""
    batch = scheduler.schedule()
    for item in batch.items:
        if item.end == len(item.sequence.token_ids):
            item.sequence.token_ids.append(0)
    return batch


def spans(batch):
    return [item[:3] for item in batch.items]
