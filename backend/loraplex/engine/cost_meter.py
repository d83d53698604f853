"""Measures what each tenant's tokens cost besides the forward pass, for the scheduler's shares.

Sampling, scores, grammars, stop strings and detokenising vary a thousandfold with the request, the
vocabulary and the machine, so they are timed rather than predicted.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch

from loraplex.engine.assembly import Assembly
from loraplex.runner.model_runner import Groups, ModelRunner, Runs, UseLogits
from loraplex.runner.step import Work
from loraplex.sampling.params import SamplingParams
from loraplex.scheduling.fairness import Tenant
from loraplex.scheduling.scheduler import ScheduledTokens
from loraplex.scheduling.shares import Costs, Shares

# The rows that take as long as reading the weights. A GPU's is about half of the ratio of its peak
# arithmetic to its bandwidth.
_FIXED_ROWS = {"cpu": 16, "cuda": 128}
# What any token may take in Python, in seconds and as a CPU's multiply-adds. Only more is charged.
_PLAIN_SECONDS, _PLAIN_PRODUCTS = 60e-6, 3e6


def costs_of(parts: Assembly) -> Costs:
    config, pool = parts.config, parts.forward.pool
    matrices = (*config.projections, config.head)
    row = _PLAIN_PRODUCTS + sum(m.in_features * m.out_features for m in matrices)
    # A position takes two products, which run at about two thirds of a matmul's rate.
    position = 3 * config.num_layers * config.num_heads * config.head_dim
    page = pool.page.num_bytes / 2  # weights of 16 bits
    return Costs(_FIXED_ROWS["cuda" if pool.pages.is_cuda else "cpu"], row / position, row / page)


class CostMeter:
    """Run a step inside `timing`, call `turn_to` before reading each piece's results, then `end`.

    Its clock is the thread's own CPU time, so that no tenant pays for a busy machine.
    """

    def __init__(self, forward: ModelRunner, shares: Shares) -> None:
        self.clock: Callable[[], float] = time.thread_time
        self._forward, self._shares = forward, shares
        self._row_seconds = (math.inf, math.inf)  # in the last two steps
        self._model_seconds = self._sampler_seconds = self._lap_start = 0.0
        self._lap_tenant: Tenant | None = None
        self._seconds: defaultdict[Tenant, float] = defaultdict(float)
        self._draws: defaultdict[Tenant, int] = defaultdict(int)
        self._costly_draws: defaultdict[Tenant, int] = defaultdict(int)

    @contextmanager
    def timing(
        self, pieces: Sequence[ScheduledTokens], works: Sequence[list[Work]]
    ) -> Iterator[ModelRunner]:
        """Gives the ModelRunner to run each piece's works with."""
        self._draws.clear()
        self._costly_draws.clear()
        for piece, own in zip(pieces, works, strict=True):
            for work in own:
                if draws := len(work.scored) + (work.draw is not None):
                    self._draws[piece.sequence.tenant] += draws
                    if work.scored or (work.draw and not _is_greedy(work.draw.params)):
                        self._costly_draws[piece.sequence.tenant] += draws
        timed, start = _SamplerTimer(self._forward, self.clock), self.clock()
        yield cast(ModelRunner, timed) if self._costly_draws else self._forward
        now = self.clock()
        # After the forward pass, the scores are turned into Python's objects.
        self._sampler_seconds = timed.seconds + now - (timed.ended or now)
        self._model_seconds = max(0, now - start - self._sampler_seconds)

    def turn_to(self, tenant: Tenant | None) -> None:
        """The time from now on is that tenant's."""
        if tenant != self._lap_tenant:
            now = self.clock()
            if self._lap_tenant:
                self._seconds[self._lap_tenant] += now - self._lap_start
            self._lap_tenant, self._lap_start = tenant, now

    def end(self, rows: float) -> None:
        """`rows` is the cost of the step's forward pass."""
        self.turn_to(None)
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


class _SamplerTimer:
    """Stands in for a ModelRunner, and times what is done with its logits."""

    def __init__(self, forward: ModelRunner, clock: Callable[[], float]) -> None:
        self.seconds = 0.0
        self.ended: float | None = None
        self._forward, self._clock = forward, clock

    def run(self, runs: Runs, groups: Groups, use: UseLogits) -> None:
        def timed_use(index: int, logits: torch.Tensor) -> None:
            if logits.is_cuda:  # the host's clock would count the forward pass, which still runs
                events.append((torch.cuda.Event(True), torch.cuda.Event(True)))
                events[-1][0].record()
                use(index, logits)
                events[-1][1].record()
            else:
                start = self._clock()
                use(index, logits)
                self.seconds += self._clock() - start

        events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._forward.run(runs, groups, timed_use)
        for start, end in events:
            end.synchronize()  # reading the tokens comes next, and would wait as long
            self.seconds += start.elapsed_time(end) / 1e3
        self.ended = self._clock()


def _is_greedy(params: SamplingParams) -> bool:
    """And so takes next to none of the sampler's time."""
    return not (
        params.temperature
        or params.logprobs is not None
        or params.min_tokens
        or params.is_penalised
        or params.is_guided
    )
