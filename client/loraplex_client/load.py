"""The load generator behind `loraplex bench`: plans requests, sends them, and times them."""

import asyncio
import json
import random
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, cycle, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from loraplex_client.errors import InvalidArgumentError, LoraplexError
from loraplex_client.results import Completion

MIXES = ("base", "identical", "uniform", "zipf", "distinct")
PERCENTILES = (50, 90, 95, 99, 100)


class Planned(NamedTuple):
    adapter: str | None
    prompt: list[int]
    arrival: float  # seconds from the start


@dataclass(frozen=True)
class Workload:
    """Closed-loop with `concurrency` callers or, given a `rate`, open-loop Poisson arrivals."""

    requests: int = 64
    concurrency: int = 32
    rate: float | None = None
    mix: str = "distinct"
    zipf_exponent: float = 1.0
    prompt_tokens: int = 64
    new_tokens: int = 64
    seed: int = 0

    @property
    def sampling(self) -> dict[str, Any]:
        return {"max_tokens": self.new_tokens, "temperature": 0, "ignore_eos": True}

    def plan(self, adapters: Sequence[str], vocab_size: int) -> list[Planned]:
        draw = random.Random(self.seed)
        # Special tokens, such as an image's placeholder, lie at the ends of a vocabulary.
        ordinary = range(vocab_size // 100, vocab_size * 9 // 10)
        gaps = [draw.expovariate(self.rate) if self.rate else 0.0 for _ in range(self.requests)]
        return [
            Planned(adapter, draw.choices(ordinary, k=self.prompt_tokens), arrival)
            for adapter, arrival in zip(self._choose(adapters, draw), accumulate(gaps), strict=True)
        ]

    def _choose(self, adapters: Sequence[str], draw: random.Random) -> Sequence[str | None]:
        if self.mix == "base":
            return [None] * self.requests
        if not adapters:
            raise InvalidArgumentError(f"the mix {self.mix} needs adapters, and none is on offer")
        if self.mix in ("identical", "distinct"):
            turns = adapters if self.mix == "distinct" else adapters[:1]
            return list(islice(cycle(turns), self.requests))
        exponent = self.zipf_exponent if self.mix == "zipf" else 0
        weights = [(i + 1) ** -exponent for i in range(len(adapters))]
        return draw.choices(adapters, weights, k=self.requests)


@dataclass
class Timing:
    """In seconds from the start. Tokens that share a response share its time."""

    adapter: str | None
    sent: float
    tokens: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.tokens)]


async def run_load(
    stream: Callable[..., AsyncIterable[Completion]],
    workload: Workload,
    plan: Sequence[Planned],
    on_done: Callable[[], object] = lambda: None,
) -> list[Timing]:
    # With a salt of its own, a run gets nothing from the prefix cache of the run before.
    sampling = workload.sampling | {"cache_salt": secrets.token_hex(8)}
    places = asyncio.Semaphore(len(plan) if workload.rate else workload.concurrency)
    start = time.perf_counter()

    async def ask(planned: Planned) -> Timing:
        await asyncio.sleep(start + planned.arrival - time.perf_counter())
        async with places:
            # In an open loop a late send counts, or a generator that lags would hide the queue.
            sent = planned.arrival if workload.rate else time.perf_counter() - start
            timing = Timing(planned.adapter, sent)
            try:
                async for piece in stream(planned.prompt, planned.adapter, **sampling):
                    timing.tokens += [time.perf_counter() - start] * len(piece.token_ids)
            except LoraplexError as error:
                timing.error = f"{error.code}: {error}"
        on_done()
        return timing

    return await asyncio.gather(*map(ask, plan))


def summarise(timings: Sequence[Timing]) -> dict[str, Any]:
    """Only requests that ended well count towards the rates and the latencies."""
    good = [timing for timing in timings if timing.error is None]
    summary: dict[str, Any] = {
        "requests": len(good),
        "errors": dict(Counter(timing.error for timing in timings if timing.error)),
    }
    if good:
        seconds = max(t.tokens[-1] for t in good) - min(t.sent for t in timings)
        summary |= {
            "seconds": seconds,
            "adapters": len({timing.adapter for timing in good} - {None}),
            "requests_per_second": len(good) / seconds,
            "output_tokens_per_second": sum(len(timing.tokens) for timing in good) / seconds,
            "latency_ms": {
                name: _spread(times) for name, times in latencies(good).items() if times
            },
        }
    return summary


def latencies(timings: Sequence[Timing]) -> dict[str, list[float]]:
    """In ms."""
    good = [timing for timing in timings if timing.error is None]
    return {
        "first_token": [1000 * (timing.tokens[0] - timing.sent) for timing in good],
        "between_tokens": [1000 * gap for timing in good for gap in timing.gaps],
        "whole_request": [1000 * (timing.tokens[-1] - timing.sent) for timing in good],
    }


def perf_analyzer_input(workload: Workload, plan: Sequence[Planned]) -> str:
    """For its --input-data. It has no flag that varies the adapter, so each entry names its own."""
    entries = [
        {
            "input_ids": {"content": planned.prompt, "shape": [len(planned.prompt)]},
            "adapter_id": [planned.adapter or ""],
            "sampling_parameters": [json.dumps(workload.sampling)],
        }
        for planned in plan
    ]
    return json.dumps({"data": entries})


def _spread(times: list[float]) -> dict[str, float]:
    points = zip(PERCENTILES, np.percentile(times, PERCENTILES).tolist(), strict=True)
    return {"mean": float(np.mean(times)), **{f"p{percent}": value for percent, value in points}}
