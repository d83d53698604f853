"""What the admission controls trade: time to first token against the gaps between tokens."""

import argparse
import asyncio
import json
import random
import tempfile
import time
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import workload
from examples.local_server import local_server
from loraplex_client import AsyncClient

PROMPT_TOKENS = 128
CHOICES = (
    "",
    "--accumulate-requests 4",
    "--steps-between-polls 8",
    "--steps-between-polls 32",
    "--prefill-share 0.05",
    "--max-running 4",
    "--queue-delay-ms 500",
)
COLUMNS = ("first token, median", "first token, p95", "gap, median", "gap, p99", "stalls a request")
# A gap of this many times the median is a stall.
STALL = 2.5


async def ask(client: AsyncClient, index: int, delay: float = 0) -> list[float]:
    """When the request was sent, and then when each token came."""
    await asyncio.sleep(delay)
    prompt = random.choices(range(100, 49152), k=PROMPT_TOKENS)
    adapter, times = workload.NAMES[index % len(workload.NAMES)], [time.perf_counter()]
    async for piece in client.stream(prompt, adapter, **workload.SAMPLING):
        times += [time.perf_counter()] * len(piece.token_ids)
    return times


async def measure_capacity(url: str) -> float:
    """Requests each second in a full batch."""
    async with AsyncClient(url) as client:
        start = time.perf_counter()
        await asyncio.gather(*(ask(client, i) for i in range(workload.NUM_REQUESTS)))
        return workload.NUM_REQUESTS / (time.perf_counter() - start)


async def run_traffic(url: str, arrivals: list[float]) -> dict[str, float]:
    async with AsyncClient(url) as client:
        await asyncio.gather(*(client.generate([1], a, max_tokens=2) for a in workload.NAMES))
        streams = await asyncio.gather(*(ask(client, *arrival) for arrival in enumerate(arrivals)))
    firsts = [times[1] - times[0] for times in streams]
    gaps = [later - earlier for times in streams for earlier, later in pairwise(times[1:])]
    seconds = [*np.percentile(firsts, [50, 95]), *np.percentile(gaps, [50, 99])]
    stalls = np.count_nonzero(np.array(gaps) > STALL * np.median(gaps)) / len(streams)
    return dict(zip(COLUMNS, [*(1000 * value for value in seconds), stalls], strict=True))


def plot(rows: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    labels = ("gap between tokens, p99 (ms)", "stalls in a request's stream")
    for axes, column, label in zip(figure.subplots(1, 2), COLUMNS[3:], labels, strict=True):
        for (name, row), marker in zip(rows.items(), "*os^DvP", strict=True):
            axes.plot(row[COLUMNS[0]], row[column], marker, markersize=9, label=name)
        axes.set(xlim=0, xlabel="time to first token, median (ms)")
        axes.set(ylim=0, ylabel=label)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=64, help="for each choice of flags")
    parser.add_argument(
        "--load", type=float, default=0.7, help="as a part of the full batch's rate"
    )
    parser.add_argument("--plot", type=Path, default=Path("docs/admission.png"))
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    rows, arrivals = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        workload.write_adapters(Path(scratch))
        for flags in CHOICES:
            with local_server(workload.MODEL, Path(scratch), *flags.split()) as server:
                if not arrivals:  # every choice gets these same Poisson arrivals
                    rate, draw = (
                        args.load * asyncio.run(measure_capacity(server.url)),
                        random.Random(0),
                    )
                    arrivals = list(
                        accumulate(draw.expovariate(rate) for _ in range(args.requests))
                    )
                rows[flags or "defaults"] = asyncio.run(run_traffic(server.url, arrivals))

    print(f"\n{rate:.2f} requests/s, in ms\n{'':26}" + "".join(f"{name:>21}" for name in COLUMNS))
    for name, row in rows.items():
        print(f"{name:26}" + "".join(f"{value:21.1f}" for value in row.values()))
    plot(rows, args.plot)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
