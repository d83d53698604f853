"""Continuous batching: each sequence's computed tokens catch up with its known ones."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from loraplex.scheduling.admission import Admission
from loraplex.scheduling.pages import AdapterNeed, PageTable


@dataclass(eq=False)
class Sequence:
    """Its owner appends to `token_ids`. The other fields are the scheduler's."""

    token_ids: list[int]
    adapters: tuple[AdapterNeed, ...] = ()  # several for a mix
    request: Hashable = field(default_factory=object)  # the same for a request's samples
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

    def __init__(
        self, pages: PageTable, page_tokens: int, max_batch_tokens: int, admission: Admission
    ) -> None:
        self.pages = pages
        self.page_tokens = page_tokens
        self.max_batch_tokens = max_batch_tokens
        self.admission = admission
        self.running: dict[Sequence, None] = {}  # oldest first
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # for room
        self.held: dict[Sequence, int] = {}  # arrivals, with the steps that ran before each came
        self.num_steps = self.num_preemptions = 0
        self.num_running_requests = 0  # as of the last plan

    def add(self, sequence: Sequence) -> None:
        self.held[sequence] = self.num_steps

    def remove(self, sequence: Sequence) -> None:
        """Frees whatever the sequence holds, at once."""
        if sequence in self.running:
            self._stop(sequence)
        elif sequence in self.held:
            del self.held[sequence]
        else:
            del self.waiting[sequence]

    def schedule(self) -> Plan:
        """Counts the plan's tokens as computed: run it, or remove its sequences."""
        preempted = self._grow_running()
        self._release_held()
        requests = _requests_of(self.running)
        # Decodes go first, so that a long prompt never stalls a stream.
        decodes = [sequence for sequence in self.running if sequence.num_pending == 1]
        prompts = iter([sequence for sequence in self.running if sequence.num_pending > 1])
        pieces = [_advance(sequence, 1) for sequence in decodes[: self.max_batch_tokens]]
        budget = self.max_batch_tokens - len(pieces)
        if decodes:
            budget = min(budget, self.admission.prefill_budget(self.max_batch_tokens))
        while budget:
            # After a preemption the pool is full, and a newcomer would be the next to go.
            sequence = next(prompts, None) or (None if preempted else self._admit(requests))
            if sequence is None:
                break
            requests.add(sequence.request)
            count = min(budget, sequence.num_pending)
            pieces.append(_advance(sequence, count))
            budget -= count
        self.num_steps += bool(pieces)
        self.num_running_requests = len(requests)
        return Plan(tuple(pieces), self.pages.pop_evicted())

    def _release_held(self) -> None:
        if not self.held:
            return
        steps_held = self.num_steps - next(iter(self.held.values()))
        if not self.running or self.admission.releases(len(_requests_of(self.held)), steps_held):
            self.waiting.update(dict.fromkeys(self.held))
            self.held.clear()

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

    def _admit(self, running: set[Hashable]) -> Sequence | None:
        """Takes pages for the whole prompt, so that no prefill is begun and then thrown away."""
        sequence = next(iter(self.waiting), None)
        if sequence is None:
            return None
        if sequence.request not in running and not self.admission.has_place(len(running)):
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


def _requests_of(sequences: Iterable[Sequence]) -> set[Hashable]:
    return {sequence.request for sequence in sequences}


def _advance(sequence: Sequence, count: int) -> Piece:
    start = sequence.num_computed
    sequence.num_computed += count
    return Piece(sequence, start, start + count, tuple(sequence.pages), sequence.adapter_pages)
