"""The standard workload through the real server, beside the machine's limit and the peers."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import psutil
from matplotlib.figure import Figure

from benchmarks import machine, peers, workload
from benchmarks.workload import MIXES, MODEL, Timer
from examples.local_server import local_server
from loraplex.loading.download import locate_model
from loraplex.models.choice import read_spec
from loraplex_client import Client

OURS, W8A8, LIMIT = "Loraplex", "Loraplex w8a8", "the machine's limit"
F16, Q8 = "llama.cpp f16", "llama.cpp q8_0"
TITLES = {
    "base": "no adapter",
    "one": "one adapter",
    "distinct": "32 adapters",
    "single": "one request",
}
# mix, ours, the other, and the least ratio
TARGETS = [
    ("distinct", OURS, "PEFT", 6),
    ("distinct", W8A8, OURS, 1.4),
    ("base", OURS, LIMIT, 0.85),
    ("base", OURS, F16, 1.3),
    ("base", OURS, Q8, 1.3),
    ("single", OURS, LIMIT, 0.75),
    ("single", OURS, F16, 1.2),
    ("single", W8A8, Q8, 1.6),
]
# Loraplex's own mix, the one that it is set against, and the least ratio
OWN_TARGETS = [
    ("distinct", "base", 0.9),
    ("sampled", "distinct", 0.93),
    ("streamed", "distinct", 0.93),
    ("four", "single", 2.5),
]

Speeds = dict[str, dict[str, float]]  # by engine and mix


def measure(timers: dict[str, Timer], own_url: str, rounds: int) -> Speeds:
    """The engines take turns, so that a slow spell of the machine touches them all."""
    config, rates = read_spec(locate_model(MODEL)), []
    runs: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in timers}
    for timer in timers.values():
        timer(MIXES["distinct"], 2)
    for turn in range(rounds):
        rates.append(machine.measure())
        for name, timer in timers.items():
            for mix, adapters in MIXES.items():
                # A peer takes up to a minute over these, so it does them once.
                is_slow = name not in (OURS, W8A8) and (
                    name == "PEFT" or mix in ("one", "distinct")
                )
                if not is_slow or turn == rounds // 2:
                    runs[name][mix].append(timer(adapters))
            for mix, (adapters, keys, stream) in workload.TRAFFIC.items() if name == OURS else ():
                timer = workload.loraplex_timer(own_url, keys=keys, stream=stream)
                runs[name][mix].append(timer(adapters))
    best = machine.best([*rates, machine.measure()])
    print(f"\nsgemm: {best.flops / 1e9:.0f} GFLOP/s. Reading: {best.bandwidth / 1e9:.0f} GB/s")
    speeds = {
        name: {mix: statistics.median(own) for mix, own in runs[name].items()} for name in timers
    }
    return speeds | {LIMIT: machine.limits(config, best)}


def report(speeds: Speeds) -> None:
    print(f"\n{'output tokens/s':20}" + "".join(f"{mix:>10}" for mix in MIXES))
    for name, row in speeds.items():
        print(f"{name:20}" + "".join(f"{row[mix]:10.0f}" for mix in MIXES))
    print()
    for mix, other, least in OWN_TARGETS:
        speed, ratio = speeds[OURS][mix], speeds[OURS][mix] / speeds[OURS][other]
        print(f"{mix} ({speed:.0f} tokens/s) / {other}: {ratio:.2f} (target: {least})")
    others = [name for name in speeds if name not in (OURS, W8A8, LIMIT)]
    best = sorted(others, key=lambda name: speeds[name]["distinct"])[-1:]
    for mix, ours, other, least in [*(("distinct", OURS, name, 3) for name in best), *TARGETS]:
        if other in speeds:
            ratio = speeds[ours][mix] / speeds[other][mix]
            print(f"{mix}, {ours} / {other}: {ratio:.2f} (target: {least})")


def draw(speeds: Speeds, path: Path) -> None:
    figure, names = Figure(figsize=(9, 2.6), layout="constrained"), list(speeds)[-2::-1]
    for axes, (mix, title) in zip(figure.subplots(1, 4, sharey=True), TITLES.items(), strict=True):
        colours = ["#1f6fb2" if name in (OURS, W8A8) else "#b0b7bd" for name in names]
        values = [speeds[name][mix] for name in names]
        axes.bar_label(axes.barh(names, values, color=colours), fmt="%.0f", padding=2)
        widest = max(speeds[name][mix if mix == "single" else "base"] for name in names)
        axes.set(title=title, xticks=[], xlim=(0, 1.25 * widest))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("output tokens per second", fontsize="medium")
    figure.savefig(path, dpi=110)


def peak_memory(pid: int) -> int:
    """The sum of each process's peak resident set, which counts shared libraries more than once."""
    root = psutil.Process(pid)
    statuses = (Path(f"/proc/{p.pid}/status").read_text() for p in [root, *root.children(True)])
    return sum(int(status.split("VmHWM:")[1].split()[0]) * 1024 for status in statuses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each mix; the median is reported")
    parser.add_argument("--no-peft", action="store_true")
    parser.add_argument("--adapters", type=Path, help="keep the adapters here, for the peers")
    for flag in ("--vllm", "--llama-cpp-f16", "--llama-cpp-q8"):
        parser.add_argument(flag, metavar="URL")
    parser.add_argument("--chart", type=Path, metavar="FILE")
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = args.adapters or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workload.write_adapters(folder)
        if not args.runs:
            return
        servers = {
            name: stack.enter_context(local_server(MODEL, folder, "--memory=1GiB", *flags))
            for name, flags in {
                OURS: ["--device=cpu"],
                W8A8: ["--device=cpu", "--quantize=w8a8"],
            }.items()
        }
        timers = {name: workload.loraplex_timer(server.url) for name, server in servers.items()}
        urls = {F16: args.llama_cpp_f16, Q8: args.llama_cpp_q8}
        timers |= {name: peers.llama_cpp_timer(url) for name, url in urls.items() if url}
        if args.vllm:
            timers["vLLM"] = peers.vllm_timer(args.vllm)
        if not args.no_peft:
            timers["PEFT"] = peers.peft_timer(MODEL, folder)
        report(speeds := measure(timers, servers[OURS].url, args.runs))
        with Client(servers[OURS].url) as client:
            info = client.info()
        used = info["cached_pages"] + info["adapter_pages"]
        print(
            f"server's peak memory: {peak_memory(servers[OURS].pid) / 1e9:.2f} GB (target: under "
            f"2.5), with {used / info['pages']:.0%} of the pool in use"
        )
    if args.chart:
        draw(speeds, args.chart)


if __name__ == "__main__":
    main()
