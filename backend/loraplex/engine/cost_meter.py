"""Measures what each tenant's tokens cost besides the forward pass, for the scheduler's shares.

Sampling, scores, grammars, stop strings and detokenising vary a thousandfold with the request, the
vocabulary and the machine, so they are timed rather than predicted.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from loraplex.kernels.layout import Pool
from loraplex.models.spec import ModelSpec
from loraplex.runner.heads import Head, NextToken
from loraplex.runner.step import Work
from loraplex.scheduling.fairness import Tenant
from loraplex.scheduling.scheduler import ScheduledTokens
from loraplex.scheduling.shares import Costs, Shares

# The rows that take as long as reading the weights. A GPU's is about half of the ratio of its peak
# arithmetic to its bandwidth.
_FIXED_ROWS = {"cpu": 16, "cuda": 128}
# What any token may take in Python, in seconds and as a CPU's multiply-adds. Only more is charged.
_PLAIN_SECONDS, _PLAIN_PRODUCTS = 60e-6, 3e6


def costs_of(spec: ModelSpec, pool: Pool) -> Costs:
    row = _PLAIN_PRODUCTS + spec.projection_size + spec.vocab_size * spec.hidden_size
    # A position takes two products, which run at about two thirds of a matmul's rate.
    position = 3 * spec.attention_width
    page = pool.page.num_bytes / 2  # weights of 16 bits
    return Costs(_FIXED_ROWS["cuda" if pool.pages.is_cuda else "cpu"], row / position, row / page)


class CostMeter:
    """Launch and collect a step inside `step`. Then call `charge_to` before each item's results
    are turned into text, and `end` after the last.

    Its clock is the thread's own CPU time, so that no tenant pays for a busy machine.
    """

    def __init__(self, shares: Shares, device: torch.device) -> None:
        self.clock: Callable[[], float] = time.thread_time
        self._shares, self._is_cuda = shares, device.type == "cuda"
        self._row_seconds = (math.inf, math.inf)  # in the last two steps
        self._model_seconds = self._sampler_seconds = self._lap_start = 0.0
        self._lap_tenant: Tenant | None = None
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._seconds: defaultdict[Tenant, float] = defaultdict(float)
        self._draws: defaultdict[Tenant, int] = defaultdict(int)
        self._costly_draws: defaultdict[Tenant, int] = defaultdict(int)

    @contextmanager
    def step(self, items: Sequence[ScheduledTokens], works: Sequence[list[Work]]) -> Iterator[None]:
        """`works` has each item's. The time outside `heads` and `collecting` is the model's."""
        self._draws.clear()
        self._costly_draws.clear()
        self._events.clear()
        for item, own in zip(items, works, strict=True):
            for head in (head for work in own for head in work.heads if head.rows):
                self._draws[item.sequence.tenant] += len(head.rows)
                if not _is_greedy(head):
                    self._costly_draws[item.sequence.tenant] += len(head.rows)
        self._sampler_seconds, start = 0.0, self.clock()
        yield
        self._model_seconds = max(0, self.clock() - start - self._sampler_seconds)

    @contextmanager
    def heads(self) -> Iterator[None]:
        """Times a launch of heads."""
        if self._is_cuda and self._costly_draws:
            # The host's clock would count the forward pass, which is still running.
            self._events.append((torch.cuda.Event(True), torch.cuda.Event(True)))
            self._events[-1][0].record()
            yield
            self._events[-1][1].record()
        else:
            with self._on_host():
                yield

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Times the turning of tokens and scores into Python's objects."""
        for start, end in self._events:
            end.synchronize()  # collecting would wait as long
            self._sampler_seconds += start.elapsed_time(end) / 1e3
        with self._on_host():
            yield

    @contextmanager
    def _on_host(self) -> Iterator[None]:
        start = self.clock()
        yield
        if self._costly_draws:
            self._sampler_seconds += self.clock() - start

    def charge_to(self, tenant: Tenant | None) -> None:
        """The time from now on is that tenant's."""
        if tenant != self._lap_tenant:
            now = self.clock()
            if self._lap_tenant:
                self._seconds[self._lap_tenant] += now - self._lap_start
            self._lap_tenant, self._lap_start = tenant, now

    def end(self, rows: float) -> None:
        """Tells the shares what each tenant's tokens cost. `rows` is the forward pass's cost."""
        self.charge_to(None)
        each = _PLAIN_SECONDS + self._model_seconds / (self._shares.costs.fixed_rows + rows)
        self._row_seconds = (self._row_seconds[1], each)
        per_costly_draw = self._sampler_seconds / max(1, sum(self._costly_draws.values()))
        for tenant, draws in self._draws.items():
            seconds = self._seconds[tenant] + self._costly_draws[tenant] * per_costly_draw
            self._shares.note_surcharge(tenant, self.in_rows(seconds / draws))
        self._seconds.clear()

    def in_rows(self, seconds: float) -> float:
        """What a token that took so long cost over a plain one."""
        return max(0, seconds - _PLAIN_SECONDS) / min(self._row_seconds)


def _is_greedy(head: Head) -> bool:
    """Whether it only takes the likeliest token, which costs next to nothing."""
    if not isinstance(head, NextToken):
        return False
    params = head.draw.params
    return not (
        params.temperature
        or params.logprobs is not None
        or params.min_tokens
        or params.is_penalised
        or params.is_guided
    )
