"""Continuous batching: each sequence's computed tokens catch up with its known ones."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from loraplex.scheduling.pages import AdapterNeed, PageTable


@dataclass(eq=False)
class Sequence:
    """Its owner appends to `token_ids`. The other fields are the scheduler's."""

    token_ids: list[int]
    adapters: tuple[AdapterNeed, ...] = ()  # several for a mix
    num_computed: int = 0  # tokens whose KV is in `pages`, once the last plan has run
    pages: list[int] = field(default_factory=list)
    adapter_pages: tuple[tuple[int, ...], ...] = ()

    @property
    def num_pending(self) -> int:
        return len(self.token_ids) - self.num_computed


class Piece(NamedTuple):
    """Compute tokens [start, end) of a sequence."""

    sequence: Sequence
    start: int
    end: int
    pages: tuple[int, ...]
    adapter_pages: tuple[tuple[int, ...], ...]


class Plan(NamedTuple):
    pieces: tuple[Piece, ...]
    evicted: tuple[str, ...]  # adapters to forget first. A piece may want one again, elsewhere


class Scheduler:
    """First come, first served, under one token budget.

    The oldest sequence is never preempted and nothing overtakes the head of the queue, so every
    sequence that fits the empty pool finishes.
    """

    def __init__(self, pages: PageTable, page_tokens: int, max_batch_tokens: int) -> None:
        self.pages = pages
        self.page_tokens = page_tokens
        self.max_batch_tokens = max_batch_tokens
        self.running: dict[Sequence, None] = {}  # oldest first
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Frees whatever the sequence holds, at once."""
        if sequence in self.running:
            self._stop(sequence)
        else:
            del self.waiting[sequence]

    def schedule(self) -> Plan:
        """Counts the plan's tokens as computed: run it, or remove its sequences."""
        preempted = self._grow_running()
        budget, pieces = self.max_batch_tokens, []
        # Decodes go first, so that a long prompt never stalls a stream.
        queue = iter(sorted(self.running, key=lambda sequence: sequence.num_pending > 1))
        while budget:
            # After a preemption the pool is full, and a newcomer would be the next to go.
            sequence = next(queue, None) or (None if preempted else self._admit())
            if sequence is None:
                break
            start, count = sequence.num_computed, min(budget, sequence.num_pending)
            pieces.append(
                Piece(sequence, start, start + count, tuple(sequence.pages), sequence.adapter_pages)
            )
            sequence.num_computed += count
            budget -= count
        return Plan(tuple(pieces), self.pages.pop_evicted())

    def _pages_short(self, sequence: Sequence) -> int:
        return -(-len(sequence.token_ids) // self.page_tokens) - len(sequence.pages)

    def _grow_running(self) -> bool:
        """Gives each running sequence room for its tokens. Returns whether any was preempted."""
        before = self.num_preemptions
        for sequence in list(self.running):
            if not (short := self._pages_short(sequence)):
                continue
            while sequence in self.running:
                if self.pages.has_room(short, last_resort=len(self.running) == 1):
                    sequence.pages += self.pages.take(short)
                    break
                self._preempt(next(reversed(self.running)))
        return self.num_preemptions > before

    def _admit(self) -> Sequence | None:
        """Takes pages for the whole prompt, so that no prefill is begun and then thrown away."""
        sequence = next(iter(self.waiting), None)
        if sequence is None:
            return None
        short = self._pages_short(sequence)
        if not self.pages.has_room(short, sequence.adapters, last_resort=not self.running):
            return None
        sequence.adapter_pages = self.pages.hold(sequence.adapters)
        sequence.pages = self.pages.take(short)
        del self.waiting[sequence]
        self.running[sequence] = None
        return sequence

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.num_preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.pages.give_back(sequence.pages)
        self.pages.release(sequence.adapters)
        sequence.pages, sequence.adapter_pages, sequence.num_computed = [], (), 0
