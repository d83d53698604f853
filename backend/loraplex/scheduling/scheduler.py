"""Continuous batching: each sequence's computed tokens catch up with its known ones."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loraplex.scheduling.admission import Admission, Pace
from loraplex.scheduling.fairness import FairQueue, Tenant, may_displace
from loraplex.scheduling.kv_layout import KvLayout, held
from loraplex.scheduling.pages import AdapterNeed, PageTable
from loraplex.scheduling.prefixes import PrefixKeys
from loraplex.scheduling.shares import Shares


@dataclass(eq=False)
class Sequence:
    """Its owner appends to `token_ids`, and may set `draft`. From `num_computed` on, the fields
    are the scheduler's."""

    token_ids: list[int]
    adapters: tuple[AdapterNeed, ...] = ()  # several for a mix
    request: Hashable = field(default_factory=object)  # the same for a request's samples
    streamed: bool = False  # then someone sees the gaps between its tokens
    tenant: Tenant = field(default_factory=Tenant)
    lane: str = field(default="", kw_only=True)  # a tenant's lanes take turns at admission
    keys: PrefixKeys | None = None  # without them it has no part in the prefix cache
    draft: list[int] = field(default_factory=list)  # guesses at the tokens after the next step's
    num_scored: int = 0  # the first tokens, whose logits are wanted too
    state_pages: int = 0  # that it holds besides its tokens', for a recurrent state
    pictures: tuple[range, ...] = ()  # stretches of tokens that one step must compute to the end
    num_computed: int = 0  # tokens whose KV is in `pages`, once the last batch has run
    num_cached: int | None = None  # tokens that it found computed, when it was first admitted
    pages: list[int] = field(default_factory=list)  # see KvLayout
    reserved: list[int] = field(default_factory=list)  # its `state_pages`
    adapter_pages: tuple[tuple[int, ...], ...] = ()
    state: dict[str, Any] = field(default_factory=dict)  # the model's. It goes with the pages
    last_step: int = 0  # in which it was scheduled

    @property
    def num_pending(self) -> int:
        return len(self.token_ids) - self.num_computed


class ScheduledTokens(NamedTuple):
    """Compute tokens [start, end) of a sequence, and then the `draft`."""

    sequence: Sequence
    start: int
    end: int
    pages: tuple[int, ...]
    adapter_pages: tuple[tuple[int, ...], ...]
    draft: tuple[int, ...] = ()


class ScheduledBatch(NamedTuple):
    items: tuple[ScheduledTokens, ...]
    evicted: tuple[str, ...]  # adapters to forget first. An item may want one again, in other pages
    early: tuple[Sequence, ...] = ()  # they start in the next step. Upload their adapters in this


class Scheduler:
    """Fair between tenants, first come, first served within one, and under one token budget.

    The oldest running sequence is never preempted. Nothing overtakes a sequence that waits for
    pages, unless its tenant has spent its share of the step. So every sequence that fits the empty
    pool finishes. A tenant whose work is over its share of a step has its sequences take turns.
    """

    def __init__(
        self,
        pages: PageTable,
        layout: KvLayout,
        max_batch_tokens: int,
        admission: Admission,
        shares: Shares,
        pace: Pace | None = None,
        uploads_ahead: bool = False,
    ) -> None:
        self.pages = pages
        self.layout = layout
        self.max_batch_tokens = max_batch_tokens
        self.admission = admission
        self.pace = pace
        self.uploads_ahead = uploads_ahead  # so that no decode waits for another's adapter
        self.shares = shares
        self.running: dict[Sequence, None] = {}  # oldest first
        self.waiting = FairQueue[Sequence]()  # for room
        self.held: dict[Sequence, int] = {}  # arrivals, with the steps that ran before each came
        self.num_steps = self.num_preemptions = 0
        self.running_requests: frozenset[Hashable] = frozenset()  # as of the last batch
        # With more, the decodes would leave a newcomer's prompt none of the budget.
        self._most_running = max_batch_tokens - max_batch_tokens // 4

    def add(self, sequence: Sequence) -> None:
        self.waiting.enrol(sequence)
        if sequence.request in self.running_requests:  # a later sample, and no new arrival
            self.waiting.push(sequence)
        else:
            self.held[sequence] = self.num_steps

    def remove(self, sequence: Sequence) -> None:
        """Frees whatever the sequence holds, at once."""
        if sequence in self.running:
            self._stop(sequence)
        elif sequence in self.held:
            del self.held[sequence]
        else:
            self.waiting.remove(sequence)
        self.waiting.forget(sequence)

    def schedule(self) -> ScheduledBatch:
        """Counts the batch's tokens as computed, so either run it or remove its sequences."""
        preempted = self._grow_running()
        self._release_held()
        self.waiting.tick()
        items, early = self._fill_step(may_admit=not preempted)
        if not items and self.shares.forgive():  # no one else has a use for the step
            items, early = self._fill_step(may_admit=not preempted)
        self.num_steps += bool(items)
        for item in items:
            item.sequence.last_step = self.num_steps
        return ScheduledBatch(tuple(items), self.pages.pop_evicted(), tuple(early))

    def accept(self, sequence: Sequence, count: int) -> None:
        """That many tokens of its draft were right, and are now among its tokens."""
        self._advance(sequence, count)

    def room_after(self, item: ScheduledTokens) -> ScheduledTokens | None:
        """The item with pages for one more token, if they can be had as a draft's would."""
        grown = self._with_draft(item, [0])
        return grown._replace(draft=()) if grown.draft else None

    def forward_cost(self, batch: ScheduledBatch) -> float:
        """The cost of the batch's rows, without what is done with their logits."""
        row = self.shares.costs.row
        return sum(
            (end - start + len(draft)) * row(start, sum(map(len, adapter_pages)))
            for _, start, end, _, adapter_pages, draft in batch.items
        )

    def distrust(self, item: ScheduledTokens, *, wholly: bool = False) -> list[int]:
        """Takes the pages that it wrote, or all its sequence's, out of the prefix cache."""
        pages = held(item.pages[0 if wholly else self.layout.index(item.start) :])
        if wholly:  # some may have left its window
            pages += held(self.pages.find(self._keys(item.sequence, 0, item.end)))
        self.pages.withdraw(pages)
        return pages

    def preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting.push(sequence, first=True)
        self.num_preemptions += 1

    def _fill_step(self, *, may_admit: bool) -> tuple[list[ScheduledTokens], list[Sequence]]:
        """Chooses decodes, then prompts, then drafts. Also returns the sequences whose adapters
        are uploaded a step early. `may_admit` is false after a preemption, when the pool is full.
        """
        shares = self.shares
        costs = {s: self._cost(s, draws=True) for s in self.running if s.num_pending == 1}
        shares.begin_step(((s.tenant, cost) for s, cost in costs.items()), self.waiting.num_tenants)
        self._make_way()
        requests = _requests_of(self.running)
        prompts = [sequence for sequence in self.running if sequence.num_pending > 1]
        # Decodes go first, so that a long prompt never stalls a stream.
        due = sorted((s for s in costs if s in self.running), key=lambda s: s.last_step)
        decodes = [s for s in due if shares.decodes.take(s.tenant, 1, costs[s])]
        items = [self._advance(sequence, 1) for sequence in decodes[: self.max_batch_tokens]]
        budget, work = self.max_batch_tokens - len(items), math.inf
        if decodes:
            budget = min(budget, self.admission.prefill_budget(self.max_batch_tokens))
        if self.pace and any(sequence.streamed for sequence in decodes):
            work = self.pace.allowance(sequence.num_computed for sequence in decodes)
        cold: set[str] = set()  # adapters that get their pages in this batch
        early = []
        while budget > 0 and work > 0:
            sequence = self._next_prompt(prompts, requests if may_admit else None, cold)
            if sequence is None:
                break
            requests.add(sequence.request)
            each = self.pace.work(sequence.num_computed) if self.pace else 1
            most = math.ceil(min(budget, sequence.num_pending, work / each))
            count = _past_pictures(sequence, self._take_prompt_share(sequence, most))
            budget, work = budget - count, work - count * each
            if self.uploads_ahead and decodes and any(n.digest in cold for n in sequence.adapters):
                early.append(sequence)
            else:
                items.append(self._advance(sequence, count))
        self._add_drafts(items)
        self.running_requests = frozenset(requests)
        return items, early

    def _cost(self, sequence: Sequence, *, draws: bool) -> float:
        """The cost of its next token's row. If it `draws`, the row's logits are used."""
        pages = sum(need.num_pages for need in sequence.adapters)
        cost = self.shares.costs.row(sequence.num_computed, pages)
        return cost + draws * self.shares.surcharge(sequence.tenant)

    def _take_prompt_share(self, sequence: Sequence, most: int) -> int:
        """How many of those tokens its tenant's share has room for, which is at least one."""
        tenant, ledger = sequence.tenant, self.shares.prompts
        is_scored = sequence.num_computed < sequence.num_scored
        count = most
        if is_scored or self.admission.prefill_share is None:  # or the operator has set the pace
            count = ledger.take(tenant, most, self._cost(sequence, draws=is_scored))
        if count == sequence.num_pending and not is_scored:
            ledger.charge(tenant, self.shares.surcharge(tenant))
        return count

    def _add_drafts(self, items: list[ScheduledTokens]) -> None:
        """Drafts get only the tokens and pages that no other sequence wants."""
        spare = max(0, self.max_batch_tokens - sum(item.end - item.start for item in items))
        for index, item in enumerate(items):
            sequence = item.sequence
            if sequence.draft and not sequence.num_pending:
                most, each = min(spare, len(sequence.draft)), self._cost(sequence, draws=True)
                most = self.shares.decodes.take(sequence.tenant, most, each)
                items[index] = self._with_draft(item, sequence.draft[:most])
                spare -= len(items[index].draft)

    def _advance(self, sequence: Sequence, count: int) -> ScheduledTokens:
        """A page is offered as soon as it is scheduled, even to later items of the same batch:
        each layer stores all of a step's KV before it reads any."""
        start = sequence.num_computed
        sequence.num_computed = end = start + count
        draws = count if start < sequence.num_scored else not sequence.num_pending
        self.waiting.charge(sequence, count + draws * self.shares.surcharge(sequence.tenant))
        for entry, key in enumerate(self._keys(sequence, start, end), self.layout.index(start)):
            self.pages.publish(sequence.pages[entry], key)
        return ScheduledTokens(sequence, start, end, tuple(sequence.pages), sequence.adapter_pages)

    def _keys(self, sequence: Sequence, start: int, end: int) -> list[bytes]:
        """Of the pages that the tokens [start, end) complete."""
        first, last = start // self.layout.page_tokens, end // self.layout.page_tokens
        if not sequence.keys or first == last:
            return []
        return self.layout.keys(sequence.keys.between(sequence.token_ids, first, last))

    def _with_draft(self, item: ScheduledTokens, draft: list[int]) -> ScheduledTokens:
        sequence = item.sequence
        entries = self._lacking(sequence, sequence.pages, item.start, len(draft))
        if entries and not self.waiting and self.pages.has_room(len(entries)):
            self._fill(sequence, entries)
        room = self.layout.num_tokens(sequence.pages) - item.end
        return item._replace(pages=tuple(sequence.pages), draft=tuple(draft[:room]))

    def _release_held(self) -> None:
        if not self.held:
            return
        steps_held = self.num_steps - next(iter(self.held.values()))
        if not self.running or self.admission.releases(len(_requests_of(self.held)), steps_held):
            for sequence in self.held:
                self.waiting.push(sequence)
            self.held.clear()

    def _lacking(
        self, sequence: Sequence, pages: list[int], start: int, more: int = 0
    ) -> list[int]:
        reach = reach_of(self.max_batch_tokens, sequence.pictures)
        return self.layout.lacking(pages, start, len(sequence.token_ids) + more, reach)

    def _fill(self, sequence: Sequence, entries: list[int]) -> None:
        self.layout.fill(sequence.pages, entries, self.pages.take(len(entries)))

    def _grow_running(self) -> bool:
        """Gives each running sequence room for its tokens. Returns whether any was preempted."""
        before = self.num_preemptions
        for sequence in self.running if any(self.layout.windows) else ():
            self.pages.give_back(self.layout.release(sequence.pages, sequence.num_computed))
        for sequence in list(self.running):
            entries = self._lacking(sequence, sequence.pages, sequence.num_computed)
            while entries and sequence in self.running:
                if self.pages.has_room(len(entries), last_resort=len(self.running) == 1):
                    self._fill(sequence, entries)
                    break
                self.preempt(self._victim(self._places()))
        return self.num_preemptions > before

    def _places(self) -> Counter[Tenant]:
        return Counter(sequence.tenant for sequence in self.running)

    def _victim(self, places: Counter[Tenant]) -> Sequence:
        """The newest sequence of the tenant with the most. The oldest only if no other runs."""
        younger = [*self.running][:0:-1] or self.running
        return max(younger, key=lambda sequence: places[sequence.tenant] / sequence.tenant.weight)

    def _make_way(self) -> None:
        """Preempts for a newcomer, if another tenant has more than its share of the batch."""
        newcomer, served = self.waiting.head(self.shares.prompts.is_spent), self.waiting.served
        while (
            newcomer
            and len(self.running) > 1
            and self._fit(newcomer, _requests_of(self.running)) is None
        ):
            victim = self._victim(places := self._places())
            # A place among the requests comes free only when all of one's samples have left.
            leaving = [victim]
            if not self._has_place(newcomer, _requests_of(self.running)):
                leaving = [s for s in self.running if s.request == victim.request]
            if (
                next(iter(self.running)) in leaving
                or served[victim.tenant] < served[newcomer.tenant]
                or not may_displace(places, newcomer.tenant, victim.tenant, len(leaving))
            ):
                return
            for sequence in reversed(leaving):
                self.preempt(sequence)

    def _next_prompt(
        self, begun: list[Sequence], running: set[Hashable] | None, cold: set[str]
    ) -> Sequence | None:
        """Returns a prompt of the least served tenant. It is one that has `begun` or, if the
        `running` requests are given, a newcomer that this call admits."""
        served, is_spent = self.waiting.served, self.shares.prompts.is_spent
        begun[:] = (sequence for sequence in begun if not is_spent(sequence.tenant))
        oldest = min(begun, key=lambda sequence: served[sequence.tenant], default=None)
        newcomer = self.waiting.head(is_spent)
        is_due = newcomer and (oldest is None or served[newcomer.tenant] < served[oldest.tenant])
        if (
            newcomer
            and is_due
            and running is not None
            and (found := self._fit(newcomer, running)) is not None
        ):
            cold.update(n.digest for n in newcomer.adapters if not self.pages.is_resident(n.digest))
            self._admit(newcomer, found)
            return newcomer
        if oldest:
            begun.remove(oldest)
        return oldest

    def _has_place(self, sequence: Sequence, running: set[Hashable]) -> bool:
        return sequence.request in running or self.admission.has_place(len(running))

    def _fit(self, sequence: Sequence, running: set[Hashable]) -> list[int] | None:
        """The cached pages that it would start from, if it can be admitted."""
        if len(self.running) >= self._most_running or not self._has_place(sequence, running):
            return None
        # The last token is always computed, for its logits.
        keys = self._keys(sequence, 0, len(sequence.token_ids) - 1)
        found = self.layout.usable(self.pages.find(keys))
        entries = self._lacking(sequence, found, self.layout.num_tokens(found))
        short = len(entries) + sequence.state_pages
        fits = self.pages.has_room(short, sequence.adapters, found, last_resort=not self.running)
        return found if fits else None

    def _admit(self, sequence: Sequence, found: list[int]) -> None:
        """Takes pages for the whole prompt, so that no prefill is begun and then thrown away."""
        self.pages.share(held(found))
        sequence.adapter_pages = self.pages.hold(sequence.adapters)
        sequence.pages, sequence.num_computed = found, self.layout.num_tokens(found)
        self._fill(sequence, self._lacking(sequence, found, sequence.num_computed))
        sequence.reserved = self.pages.take(sequence.state_pages)
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        self.waiting.admit(sequence)
        self.running[sequence] = None

    def _stop(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.pages.give_back(held(sequence.pages) + sequence.reserved)
        self.pages.release(sequence.adapters)
        sequence.pages, sequence.adapter_pages, sequence.num_computed = [], (), 0
        sequence.reserved, sequence.state = [], {}


def reach_of(max_batch_tokens: int, pictures: Iterable[range]) -> int:
    """The most tokens that one step computes of a sequence with those pictures."""
    return max_batch_tokens + max(map(len, pictures), default=0)


def _past_pictures(sequence: Sequence, count: int) -> int:
    """That many of its next tokens, and the rest of any picture that they end in."""
    end = sequence.num_computed + count
    return count + sum(own.stop - end for own in sequence.pictures if own.start < end < own.stop)


def _requests_of(sequences: Iterable[Sequence]) -> set[Hashable]:
    return {sequence.request for sequence in sequences}
