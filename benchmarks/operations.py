"""How the server holds up under stress. It fails if a section misses its target."""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks import heavy_loads, isolation, overload, workload
from benchmarks.random_adapters import link_adapter, write_adapter
from examples.local_server import local_server
from loraplex_client import AsyncClient

BUSY_TARGET, BUSY_ROUNDS = 0.45, 5
STREAM_COUNTS, STREAMS_TARGET = (200, 2000), 1.5


def beside_a_busy_process(scratch: Path) -> bool:
    workload.write_adapters(scratch)
    mix, alone, beside = workload.NAMES[:4], [], []
    with local_server(workload.MODEL, scratch, "--device=cpu") as server:
        timer = workload.loraplex_timer(server.url)
        timer(mix)
        for _ in range(BUSY_ROUNDS):
            alone.append(timer(mix))
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    beside.append(timer(mix))
                finally:
                    busy.kill()
    quick, slow = statistics.median(alone), statistics.median(beside)
    print(
        f"\nfour requests: {quick:.0f} tokens/s alone, {slow:.0f} beside a busy process: ", end=""
    )
    print(f"{slow / quick:.2f} of the speed (target: {BUSY_TARGET})")
    return slow >= BUSY_TARGET * quick


async def _cpu_for_each_stream(url: str, count: int) -> float:
    """They open at once, over a tenth as many adapters. Every other one leaves half-way."""

    async def read(number: int) -> None:
        sampling, tokens = workload.SAMPLING | {"max_tokens": 32}, 0
        name = f"copy-{number % (count // 10)}"
        async with client.stream(workload.fresh_prompt(8), name, **sampling) as stream:
            async for piece in stream:
                if (tokens := tokens + len(piece.token_ids)) >= 16 and number % 2:
                    return

    async with AsyncClient(url) as client:
        engine = psutil.Process((await client.info())["ranks"][0]["pid"])
        before = sum(engine.cpu_times()[:2])
        await asyncio.gather(*map(read, range(count)))
        return (sum(engine.cpu_times()[:2]) - before) / count


def with_many_streams(scratch: Path) -> bool:
    model, adapters = isolation.write_tiny_model(scratch / "model"), scratch / "adapters"
    write_adapter(adapters / "source", model, workload.RANK, 0)
    for number in range(max(STREAM_COUNTS) // 10):
        link_adapter(adapters / f"copy-{number}", adapters / "source", 1 + number)
    # With one thread, the CPU time includes no spinning.
    with local_server(model, adapters, "--device=cpu", "--threads=1") as server:
        _, few, many = (
            asyncio.run(_cpu_for_each_stream(server.url, count))
            for count in (STREAM_COUNTS[0], *STREAM_COUNTS)
        )
    print(f"\nthe engine's CPU time for a stream: {few * 1e3:.1f} ms of {STREAM_COUNTS[0]}", end="")
    print(f", {many * 1e3:.1f} ms of {STREAM_COUNTS[1]}: {many / few:.2f} times", end="")
    print(f" (target: {STREAMS_TARGET})")
    return many <= STREAMS_TARGET * few


def main() -> None:
    sections: dict[str, Callable[[Path], bool]] = {
        "overload": overload.measure,
        "isolation": lambda scratch: isolation.measure(scratch, loads, tiny=False),
        "isolation-tiny": lambda scratch: isolation.measure(scratch, loads, tiny=True),
        "busy": beside_a_busy_process,
        "streams": with_many_streams,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)} (default: all)")
    parser.add_argument("--load", action="append", help="only heavy loads with this in their title")
    options, missed = parser.parse_args(), []
    if unknown := set(options.sections) - sections.keys():
        parser.error(f"there is no section {min(unknown)!r}")
    loads = [x for x in heavy_loads.LOADS if any(word in x.title for word in options.load or [""])]
    for name in options.sections or sections:
        with tempfile.TemporaryDirectory() as scratch:
            if not sections[name](Path(scratch)):
                missed.append(name)
    if missed:
        raise SystemExit(f"A target was missed in {', '.join(missed)}.")


if __name__ == "__main__":
    main()
