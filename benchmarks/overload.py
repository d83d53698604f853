"""How soon a full queue refuses, a flooded server answers another, and a killed engine is back."""

import asyncio
import contextlib
import os
import signal
import statistics
import time
from pathlib import Path

from benchmarks import workload
from benchmarks.workload import MODEL, NAMES, SAMPLING, fresh_prompt
from examples.local_server import local_server
from loraplex_client import AsyncClient, Client, LoraplexError, OverloadedError

# On the CPU a full batch is three quarters of max_batch_tokens.
FULL_BATCH, FLOOD, MAX_QUEUE, RUNS = 191, 1000, 820, 5
LONG = SAMPLING | {"max_tokens": 300}


async def first_token(client: AsyncClient) -> float:
    start = time.perf_counter()
    async with client.stream(fresh_prompt(), NAMES[1], **SAMPLING) as stream:
        await anext(stream)
    return time.perf_counter() - start


async def under_load(url: str) -> bool:
    """Whether both targets are met."""
    async with AsyncClient(url) as client:
        tasks: list[asyncio.Task[object]] = []

        def send(count: int) -> None:
            asks = (client.generate(fresh_prompt(8), NAMES[0], **LONG) for _ in range(count))
            tasks.extend(map(asyncio.create_task, asks))

        async def flood(total: int) -> None:
            send(total - len(tasks))
            while (info := await client.info())["running"] < FULL_BATCH or (
                info["running"] + info["waiting"] < total
            ):
                await asyncio.sleep(0.2)

        async def probe() -> float:
            times = []
            for _ in range(RUNS):
                await asyncio.sleep(1)
                times.append(await first_token(client))
            return statistics.median(times)

        await client.generate([1], NAMES[1], max_tokens=1)
        await flood(FULL_BATCH)
        quiet = await probe()
        await flood(FLOOD)
        flooded = await probe()
        print(
            f"\nfirst token: {quiet:.2f} s at a full batch, {flooded:.2f} s behind {FLOOD}", end=""
        )
        print(f" requests of another adapter: {flooded / quiet:.1f} times (target: 3)")

        while not any(task.done() and task.exception() for task in tasks):
            send(20)
            await asyncio.sleep(0.5)
        refusals = []
        for _ in range(20):
            start = time.perf_counter()
            with contextlib.suppress(TimeoutError):
                try:
                    await asyncio.wait_for(client.generate([1], NAMES[0], **LONG), 2)
                except OverloadedError:
                    refusals.append(time.perf_counter() - start)
        print(f"slowest of {len(refusals)} refusals: {max(refusals) * 1e3:.0f} ms (target: 100)")
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        return flooded <= 3 * quiet and max(refusals) <= 0.1


def recovery(url: str, number: signal.Signals) -> float:
    with Client(url, timeout=1) as client:
        os.kill(client.info()["ranks"][0]["pid"], number)
        start = time.perf_counter()
        while True:
            with contextlib.suppress(LoraplexError):
                client.generate([1], max_tokens=1)
                return time.perf_counter() - start
            time.sleep(0.1)


def measure(scratch: Path) -> bool:
    """Whether every target is met."""
    workload.write_adapters(scratch)
    with local_server(MODEL, scratch, "--device=cpu", f"--max-queue={MAX_QUEUE}") as server:
        is_met = asyncio.run(under_load(server.url))
        time.sleep(3)
        for fault, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
            seconds = recovery(server.url, number)
            print(f"engine {fault}: back in {seconds:.0f} s (target: 60)")
            is_met &= seconds <= 60
    return is_met
