"""`loraplex bench`: its flags, its progress bar and its reports."""

import argparse
import asyncio
import importlib.util
import json
import math
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from loraplex.launch.ask import connect, print_table
from loraplex.launch.ignored import warn
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError
from loraplex_client import AsyncClient
from loraplex_client.gateway_client import GatewayClient
from loraplex_client.load import (
    MIXES,
    Planned,
    Timing,
    Workload,
    latencies,
    perf_analyzer_input,
    run_load,
    summarise,
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    def add(group: Any, name: str, kind: Callable[[str], Any], meaning: str) -> None:
        default = getattr(Workload, name.replace("-", "_"))
        meaning += "" if default is None else " (default: %(default)s)"
        group.add_argument(f"--{name}", type=kind, default=default, metavar="N", help=meaning)

    add(parser, "requests", count, "in all")
    arrivals = parser.add_mutually_exclusive_group()
    add(arrivals, "concurrency", count, "closed loop: requests that are open at once")
    add(arrivals, "rate", number, "open loop: Poisson arrivals each second")
    parser.add_argument("--mix", choices=MIXES, default=Workload.mix, help="(default: distinct)")
    add(parser, "zipf-exponent", number, "of the zipf mix")
    parser.add_argument("--adapters", default="*", metavar="PATTERN", help="use only these names")
    add(parser, "prompt-tokens", count, "random ones")
    add(parser, "new-tokens", count, "greedy ones")
    add(parser, "seed", int, "of the prompts, the mix and the arrivals")
    for name, meaning in (
        ("json", "write the summary and every token's time"),
        ("plot", "draw the latencies, as PNG, SVG or PDF (needs matplotlib)"),
        ("perf-analyzer-input", "only write the requests, for perf_analyzer's --input-data"),
    ):
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=meaning)


def count(text: str) -> int:
    number(text)
    return int(text)


def number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def bench(args: argparse.Namespace) -> None:
    _check_outputs(args)
    _warn_of_idle_flags(args)
    workload = Workload(**{option.name: getattr(args, option.name) for option in fields(Workload)})
    with connect(args) as client:
        info = client.info()
        generating = (a for a in client.adapters() if a.keys().isdisjoint(("error", "task")))
        usable = (a["name"] for a in generating if a["tier"] != "base")
    names = [name for name in usable if fnmatchcase(name, args.adapters)]
    plan = workload.plan(names, info["vocab_size"])
    if args.perf_analyzer_input:
        args.perf_analyzer_input.write_text(perf_analyzer_input(workload, plan))
        return

    timings = asyncio.run(_run(args, client, workload, plan))
    summary = summarise(timings)
    if args.json:
        report = {"server": info, "workload": asdict(workload), **summary}
        args.json.write_text(json.dumps(report | {"timings": [*map(asdict, timings)]}))
    if summary["requests"]:
        _print_summary(summary)
        if args.plot:
            _plot(timings, args.plot)
    if errors := summary["errors"]:
        raise LoraplexError(f"{sum(errors.values())} requests failed, as with {next(iter(errors))}")


def _check_outputs(args: argparse.Namespace) -> None:
    """Before the run, whose figures would otherwise be lost."""
    for path in filter(None, (args.json, args.plot, args.perf_analyzer_input)):
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidArgumentError(f"cannot write {path}: give a file in a folder that exists")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InvalidArgumentError("--plot must end in .png, .svg or .pdf")
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise LoraplexError("--plot needs matplotlib: run `pip install matplotlib`")


def _warn_of_idle_flags(args: argparse.Namespace) -> None:
    if args.zipf_exponent != Workload.zipf_exponent and args.mix != "zipf":
        warn("--zipf-exponent does nothing without --mix zipf")
    for name in ("json", "plot", "rate", "concurrency") if args.perf_analyzer_input else ():
        if getattr(args, name) != getattr(Workload, name, None):
            warn(f"--{name} does nothing, since --perf-analyzer-input only writes the requests")


async def _run(
    args: argparse.Namespace, asked: object, workload: Workload, plan: list[Planned]
) -> list[Timing]:
    client = asked if isinstance(asked, GatewayClient) else AsyncClient(args.url, args.name)
    stream = client.stream_async if isinstance(client, GatewayClient) else client.stream
    async with client:
        # Opens the connection. Adapters are left cold, since loading them is part of serving.
        await run_load(stream, replace(workload, new_tokens=1), [Planned(None, plan[0].prompt, 0)])
        with Progress(console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task("requests", total=len(plan))
            return await run_load(stream, workload, plan, lambda: progress.advance(task))


def _print_summary(summary: dict[str, Any]) -> None:
    print(
        "{requests} requests over {adapters} adapters in {seconds:.1f} s: "
        "{requests_per_second:.2f} requests/s, "
        "{output_tokens_per_second:.0f} output tokens/s".format(**summary)
    )
    spreads = summary["latency_ms"]
    rows = [
        [name.replace("_", " "), *(f"{x:.1f}" for x in spreads[name].values())] for name in spreads
    ]
    print_table([["ms", *spreads["first_token"]], *rows])


def _plot(timings: list[Timing], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, (name, times) in zip(figure.subplots(1, 3), latencies(timings).items(), strict=True):
        if times:
            axes.ecdf(times)
        axes.set(xlim=0, xlabel=f"{name.replace('_', ' ')} (ms)", ylabel="share at or below")
        axes.grid(alpha=0.3)
    figure.savefig(path)
