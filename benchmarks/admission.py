"""What the admission controls trade: time to first token against the gaps between tokens."""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import workload
from examples.local_server import local_server
from loraplex_client import AsyncClient
from loraplex_client.load import Workload, latencies, run_load, summarise

PROMPT_TOKENS = 128
CHOICES = (
    "",
    "--accumulate-requests 4",
    "--steps-between-polls 8",
    "--steps-between-polls 32",
    "--prefill-share 1",
    "--max-running 4",
    "--queue-delay-ms 500",
)
COLUMNS = ("first token, median", "first token, p95", "gap, median", "gap, p99", "stalls a request")
# A gap of this many times the median is a stall.
STALL = 2.5


async def measure_capacity(url: str) -> float:
    """Requests each second in a full batch."""
    burst = Workload(workload.NUM_REQUESTS, prompt_tokens=PROMPT_TOKENS)
    async with AsyncClient(url) as client:
        timings = await run_load(
            client.stream, burst, burst.plan(workload.NAMES, workload.VOCAB_SIZE)
        )
    return summarise(timings)["requests_per_second"]


async def run_traffic(url: str, steady: Workload) -> dict[str, float]:
    async with AsyncClient(url) as client:
        await asyncio.gather(*(client.generate([1], a, max_tokens=2) for a in workload.NAMES))
        timings = await run_load(
            client.stream, steady, steady.plan(workload.NAMES, workload.VOCAB_SIZE)
        )
    if errors := summarise(timings)["errors"]:
        raise SystemExit(str(errors))
    firsts, gaps, _ = latencies(timings).values()
    stalls = np.count_nonzero(np.array(gaps) > STALL * np.median(gaps)) / len(timings)
    figures = [*np.percentile(firsts, [50, 95]), *np.percentile(gaps, [50, 99]), stalls]
    return dict(zip(COLUMNS, figures, strict=True))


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
    rows, rate = {}, 0.0
    with tempfile.TemporaryDirectory() as scratch:
        workload.write_adapters(Path(scratch))
        for flags in CHOICES:
            with local_server(workload.MODEL, Path(scratch), *flags.split()) as server:
                # Every choice gets the same Poisson arrivals.
                rate = rate or args.load * asyncio.run(measure_capacity(server.url))
                steady = Workload(args.requests, rate=rate, prompt_tokens=PROMPT_TOKENS)
                rows[flags or "defaults"] = asyncio.run(run_traffic(server.url, steady))

    print(f"\n{rate:.2f} requests/s, in ms\n{'':26}" + "".join(f"{name:>21}" for name in COLUMNS))
    for name, row in rows.items():
        print(f"{name:26}" + "".join(f"{value:21.1f}" for value in row.values()))
    plot(rows, args.plot)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
