"""How long a start takes, and how far a long prompt holds up the running streams."""

import asyncio
import os
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from benchmarks import workload
from benchmarks.workload import MODEL, NAMES, SAMPLING, fresh_prompt
from examples.local_server import local_server
from loraplex_client import AsyncClient

STREAMS, QUIET_TOKENS, LONG_PROMPT, RUNS = 16, 40, 2000, 3


async def interrupt(url: str) -> tuple[float, float, float]:
    """Seconds: the streams' quiet median gap, their longest during the prefill, and its length."""
    times: list[list[float]] = [[] for _ in range(STREAMS)]
    async with AsyncClient(url) as client:

        async def follow(adapter: str, own: list[float]) -> None:
            async for _ in client.stream(fresh_prompt(), adapter, **SAMPLING | {"max_tokens": 999}):
                own.append(time.perf_counter())

        async def until_each_has(counts: list[int]) -> None:
            while any(len(own) < count for own, count in zip(times, counts, strict=True)):
                await asyncio.sleep(0.05)

        tasks = [asyncio.create_task(follow(NAMES[i], own)) for i, own in enumerate(times)]
        await until_each_has([1] * STREAMS)
        settled = time.perf_counter()
        await until_each_has([QUIET_TOKENS] * STREAMS)
        sent = time.perf_counter()
        await client.generate(fresh_prompt(LONG_PROMPT), NAMES[STREAMS], max_tokens=1)
        done = time.perf_counter()
        await until_each_has([len(own) + 1 for own in times])
        for task in tasks:
            task.cancel()
    gaps = [pair for own in times for pair in pairwise(own)]
    quiet = statistics.median(end - start for start, end in gaps if settled <= start and end < sent)
    return (
        quiet,
        max(end - start for start, end in gaps if end >= sent and start <= done),
        done - sent,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        workload.write_adapters(Path(scratch))
        # An empty cache of kernels, with the downloaded model still in reach.
        os.environ |= {"HF_HUB_CACHE": HF_HUB_CACHE, "XDG_CACHE_HOME": f"{scratch}/.cache"}
        start = time.perf_counter()
        with local_server(MODEL, Path(scratch), "--device=cpu"):
            print(f"\nfirst start: {time.perf_counter() - start:.1f} s")
        start = time.perf_counter()
        with local_server(MODEL, Path(scratch), "--device=cpu") as server:
            print(f"\nsecond start: {time.perf_counter() - start:.1f} s (target: 15)")
            workload.loraplex_timer(server.url)(NAMES, 2)
            for _ in range(RUNS):
                quiet, longest, prefill = asyncio.run(interrupt(server.url))
                print(
                    f"quiet gap {quiet * 1e3:.0f} ms, longest {longest * 1e3:.0f} ms in a prefill "
                    f"of {prefill:.1f} s: {longest / quiet:.1f} times (target: 4)"
                )


if __name__ == "__main__":
    main()
