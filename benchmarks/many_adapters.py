"""Start-up with 10,000 adapters, and Zipf traffic over 2,000 beside the same over 32."""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import workload
from benchmarks.random_adapters import link_adapter, write_adapter
from benchmarks.standard import peak_memory
from examples.local_server import local_server
from loraplex.loading.download import locate_model
from loraplex_client import AsyncClient

RANKS, NUM_FILES, NUM_FOLDERS = (8, 16, 32, 64), 200, 10_000
MANY, FEW = 2000, 32
FLAGS = ("--device=cpu", "--memory=1GiB", "--host-cache=1GiB")


class Spell(NamedTuple):
    speed: float
    miss_rate: float
    most_cached: int


def write_adapters(root: Path) -> None:
    """Ranks take turns, so that both kinds of traffic have the same spread of them."""
    model = locate_model(workload.MODEL)
    for i in range(NUM_FOLDERS):
        if i < NUM_FILES:
            write_adapter(root / "all" / str(i), model, RANKS[i % len(RANKS)], seed=i)
        else:
            alpha = 2 * RANKS[i % len(RANKS)] + i / NUM_FOLDERS
            link_adapter(root / "all" / str(i), root / "all" / str(i % NUM_FILES), alpha)
    link_adapter(root / "one" / "0", root / "all" / "0", 16)


def time_start(adapters: Path) -> float:
    start = time.perf_counter()
    with local_server(workload.MODEL, adapters, *FLAGS):
        return time.perf_counter() - start


async def run_spell(client: AsyncClient, num_adapters: int, count: int, seed: int) -> Spell:
    """Closed-loop Zipf traffic with exponent 1, 32 requests at a time."""
    weights = [1 / (i + 1) for i in range(num_adapters)]
    names = iter(random.Random(seed).choices(range(num_adapters), weights, k=count))
    loads, cached = (await client.info())["adapter_loads"], [0]

    async def user() -> None:
        for name in names:
            await client.generate(workload.fresh_prompt(), str(name), **workload.SAMPLING)
            cached.append((await client.info())["host_cache_bytes"])

    start = time.perf_counter()
    await asyncio.gather(*(user() for _ in range(workload.NUM_REQUESTS)))
    speed = count * workload.NEW_TOKENS / (time.perf_counter() - start)
    return Spell(speed, ((await client.info())["adapter_loads"] - loads) / count, max(cached))


async def run_traffic(url: str, rounds: int, count: int) -> dict[int, list[Spell]]:
    """The two kinds take turns, each after a warm-up that gives the cache its own contents."""
    spells: dict[int, list[Spell]] = {FEW: [], MANY: []}
    async with AsyncClient(url) as client:
        for seed in range(rounds):
            for size, found in spells.items():
                weights = [1 / (i + 1) for i in range(size)]
                warm = range(FEW) if size == FEW else random.choices(range(size), weights, k=200)
                for name in warm:
                    await client.generate([1], str(name), max_tokens=1)
                found.append(await run_spell(client, size, count, seed))
                print(f"{size} adapters: {found[-1].speed:.0f} tokens/s", flush=True)
    return spells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=160, help="of each kind, in each round")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_adapters(root)
        time_start(root / "one")  # compiles the kernels, if need be
        one, many = time_start(root / "one"), time_start(root / "all")
        with local_server(workload.MODEL, root / "all", *FLAGS) as server:
            idle = peak_memory(server.pid)
            spells = asyncio.run(run_traffic(server.url, args.rounds, args.requests))
            peak = peak_memory(server.pid)

    print(f"\nstart-up: {one:.1f} s with 1 adapter, {many:.1f} s with {NUM_FOLDERS} (target: +2 s)")
    speeds = {size: statistics.mean(s.speed for s in found) for size, found in spells.items()}
    for size, found in spells.items():
        misses = statistics.mean(spell.miss_rate for spell in found)
        print(f"Zipf over {size:4}: {speeds[size]:.0f} tokens/s, miss rate {misses:.2f}")
    print(f"ratio: {speeds[MANY] / speeds[FEW]:.2f} (target: 0.92)")
    print(f"host cache at most {max(s.most_cached for s in spells[MANY]) / 2**30:.2f} GiB (of 1)")
    print(
        f"peak memory: {peak / 2**30:.2f} GiB, {(peak - idle) / 2**30:.2f} above the start's (of 2)"
    )


if __name__ == "__main__":
    main()
