"""What records, versions, a large bucket and the batch command cost."""

import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks import workload
from benchmarks.random_adapters import write_adapter
from benchmarks.workload import MODEL, NAMES, NEW_TOKENS, RANK, SAMPLING, fresh_prompt
from examples.local_server import free_ports, local_server
from loraplex.loading.download import locate_model
from loraplex.registry.files import CONFIG_FILE
from tests.support.s3 import BUCKET, S3
from tests.support.server import LORAPLEX, Server
from tests.support.tiny import ADAPTERS, Tiny, Zoo, random_prompt

FLAGS = ("--memory=1GiB", "--device=cpu")
ROUTE = "/v1/completions"


def body(name: str) -> dict[str, Any]:
    return {"model": name, "prompt": fresh_prompt(), **SAMPLING}


async def send(url: str, bodies: list[dict[str, Any]], width: int) -> float:
    """Returns the seconds."""
    todo = iter(bodies)

    async def keep_asking(http: httpx.AsyncClient) -> None:
        async with http:
            for each in todo:
                (await http.post(ROUTE, json=each)).raise_for_status()

    options = {"trust_env": False, "timeout": 900, "verify": httpx.create_ssl_context()}
    clients = [httpx.AsyncClient(base_url=url, **options) for _ in range(width)]
    start = time.perf_counter()
    await asyncio.gather(*map(keep_asking, clients))
    return time.perf_counter() - start


@contextlib.contextmanager
def gateway(triton: str, *flags: str) -> Iterator[tuple[str, psutil.Process]]:
    (port,) = free_ports(1)
    command = [*LORAPLEX, "gateway", f"--url={triton}", f"--openai-port={port}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.terminate()


def records(home: Path) -> None:
    """Two gateways take turns in front of one Triton."""
    workload.write_adapters(home / "adapters")
    flags = (f"--state={home / 'state'}", f"--request-log={home / 'log'}")
    with (
        local_server(MODEL, home / "adapters", *FLAGS) as server,
        gateway(server.url) as plain,
        gateway(server.url, *flags) as recording,
    ):
        seconds: dict[str, list[float]] = {plain[0]: [], recording[0]: []}
        used = dict.fromkeys(seconds, 0.0)
        for number in range(-1, 9):
            for url, process in (plain, recording)[:: 1 if number % 2 else -1]:
                before = sum(process.cpu_times()[:2])
                took = asyncio.run(send(url, [*map(body, NAMES)], len(NAMES)))
                if number >= 0:
                    seconds[url].append(took)
                    used[url] += sum(process.cpu_times()[:2]) - before
    costs = sorted(1 - without / with_ for without, with_ in zip(*seconds.values(), strict=True))
    shares = [used[url] / sum(seconds[url]) for url in seconds]
    print(
        f"usage on disk and the log cost {statistics.median(costs):.1%} (target: 2%; "
        f"{costs[0]:.1%} to {costs[-1]:.1%}). The gateway takes {shares[0]:.2%} of a core without "
        f"them, and {shares[1]:.2%} with them"
    )


def versions(home: Path) -> None:
    """A stream runs on the adapter throughout, and each load has new weights."""
    (adapters := home / "adapters").mkdir()
    runs, located = home / "runs", locate_model(MODEL)
    for seed in range(11):
        write_adapter(runs / str(seed), located, RANK, seed)

    async def measure(http: httpx.AsyncClient) -> None:
        async def load(seed: int) -> float:
            start, place = time.perf_counter(), {"lora_name": "policy", "lora_path": str(seed)}
            (await http.post("/v1/load_lora_adapter", json=place)).raise_for_status()
            reply = await http.post(ROUTE, json=body("policy") | {"max_tokens": 1})
            assert reply.json()["adapter_version"] == f"policy@{seed + 1}"
            return time.perf_counter() - start

        async def listen() -> None:
            endless = body("policy") | {"max_tokens": 4000, "stream": True}
            async with http.stream("POST", ROUTE, json=endless) as reply:
                async for _ in reply.aiter_bytes():
                    times.append(time.perf_counter())

        async def longest_gap(work: Any) -> tuple[float, list[float]]:
            times.clear()
            results = [await each for each in work]
            return 1000 * max(later - earlier for earlier, later in pairwise(times)), results

        await load(0)
        times: list[float] = []
        listener = asyncio.create_task(listen())
        await asyncio.sleep(1)
        asks = (http.post(ROUTE, json=body("policy") | {"max_tokens": 1}) for _ in range(10))
        usual, _ = await longest_gap(asks)
        longest, waits = await longest_gap(map(load, range(1, 11)))
        assert not listener.done()
        listener.cancel()
        print(
            f"from a saved version to its first token: {statistics.median(waits):.2f} s, at most "
            f"{max(waits):.2f} s (target: 1 s). The stream's longest gap is {longest:.0f} ms, "
            f"and {usual:.0f} ms beside the same requests with no loads"
        )

    async def connected(url: str) -> None:
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
            await measure(http)

    with local_server(MODEL, adapters, *FLAGS, f"--load-from={runs}") as server:
        asyncio.run(connected(server.gateway))


def bucket(home: Path) -> None:
    """Only one adapter under each prefix has weights, which a start never looks for."""
    tiny, count = Zoo(home / "zoo")["llama"], 100_000
    config = (tiny.adapters / "q-v" / CONFIG_FILE).read_bytes()

    async def fill(store: Any) -> None:
        async def keep_writing() -> None:
            for number in numbers:
                await store.put_async(f"many/a{number}/{CONFIG_FILE}", config)

        numbers = iter(range(count - 1))
        await asyncio.gather(*(keep_writing() for _ in range(16)))

    with S3(home / "s3") as s3:
        os.environ.update(s3.env)
        asyncio.run(fill(s3.store()))
        seconds: dict[str, list[float]] = {"one": [], "many": []}
        for prefix in seconds:
            s3.upload(tiny.adapters / "q-v", f"{prefix}/q-v")
        for number, prefix in enumerate([*seconds] * 5):
            start, cache = time.perf_counter(), f"--disk-cache-dir={home / str(number)}"
            served = Tiny(tiny.model, f"{BUCKET}/{prefix}")
            with Server.serve(served, cache) as server:
                asyncio.run(send(server.gateway, [{"model": "q-v", "prompt": "a"}], 1))
                seconds[prefix].append(time.perf_counter() - start)
    one, many = map(statistics.median, seconds.values())
    print(
        f"from the start to a first answer: {one:.1f} s with 1 adapter in the bucket, and "
        f"{many:.1f} s with {count:,} (target: under 1 s more)"
    )


def run_batch(home: Path, bodies: Iterator[dict[str, Any]], *words: object) -> tuple[float, int]:
    """Returns the seconds, and the peak resident bytes."""
    with (home / "in").open("w") as file:
        for number, each in enumerate(bodies):
            line = {"custom_id": str(number), "method": "POST", "url": ROUTE, "body": each}
            print(json.dumps(line), file=file)
    (home / "out").unlink(missing_ok=True)
    command = [*LORAPLEX, "batch", home / "in", "-o", home / "out", *map(str, words)]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.1)
    seconds = time.perf_counter() - start
    with (home / "out").open() as file:
        assert sum(json.loads(x)["response"]["status_code"] == 200 for x in file) == number + 1
    return seconds, peak


def batch(home: Path) -> None:
    tiny, names = Zoo(home / "zoo")["llama"], [*ADAPTERS]
    for count in (10_000, 100_000):
        bodies = (
            {"model": names[i % len(names)], "prompt": random_prompt(16, i), "max_tokens": 1}
            for i in range(count)
        )
        flags = (f"--adapters={tiny.adapters}", "--memory=8MiB", "--threads=1")
        seconds, peak = run_batch(home, bodies, tiny.model, *flags)
        print(f"{count:,} lines on a tiny model: {seconds:.0f} s, and {peak / 2**20:.0f} MiB")

    workload.write_adapters(adapters := home / "adapters")
    own, ratios = (MODEL, f"--adapters={adapters}", *FLAGS), []
    with local_server(MODEL, adapters, *FLAGS) as server:
        for _ in range(3):
            served = asyncio.run(send(server.gateway, [*map(body, NAMES * 4)], 128))
            start, _ = run_batch(home, iter([body(NAMES[0]) | {"max_tokens": 1}]), *own)
            whole, _ = run_batch(home, map(body, NAMES * 4), *own)
            ratios.append(served / (whole - start))
            speeds = (len(NAMES) * 4 * NEW_TOKENS / x for x in (served, whole - start))
            print("the server makes {:.0f} tokens/s, and the batch command {:.0f}".format(*speeds))
    print(f"the median ratio is {statistics.median(ratios):.2f} (target: 1)")


def main() -> None:
    sections = {section.__name__: section for section in (records, versions, bucket, batch)}
    for name in sys.argv[1:] or sections:
        with tempfile.TemporaryDirectory() as scratch:
            sections[name](Path(scratch))


if __name__ == "__main__":
    main()
