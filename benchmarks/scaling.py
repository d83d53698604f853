"""The standard workload on larger models, with more requests, and with longer prompts."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import machine, workload
from benchmarks.standard import OWN_TARGETS
from benchmarks.workload import MIXES, MODEL, NEW_TOKENS, PROMPT_TOKENS
from examples.local_server import local_server
from loraplex.loading.download import locate_model
from loraplex.models.choice import read_spec


class Case(NamedTuple):
    model: str = MODEL
    times: int = 1  # the requests
    prompt_tokens: int = PROMPT_TOKENS
    new_tokens: int = NEW_TOKENS


CASES = {
    "SmolLM2-360M": Case("HuggingFaceTB/SmolLM2-360M-Instruct"),
    # Shorter requests, since a machine drifts by more than these ratios over runs of minutes.
    "SmolLM2-1.7B": Case("HuggingFaceTB/SmolLM2-1.7B-Instruct", prompt_tokens=16, new_tokens=16),
    "requests": Case(times=10),
    "prompts": Case(prompt_tokens=10 * PROMPT_TOKENS),
}


def serve(stack: ExitStack, model: str, adapters: Path, *flags: str) -> str:
    server = local_server(model, adapters, "--device=cpu", "--memory=4GiB", *flags)
    url = stack.enter_context(server).url
    workload.loraplex_timer(url, prompt_tokens=2)(MIXES["distinct"], 2)
    return url


def measure(name: str, rounds: int) -> None:
    case, speeds = CASES[name], defaultdict(list)
    timer = partial(workload.loraplex_timer, prompt_tokens=case.prompt_tokens)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workload.write_adapters(folder, case.model)
        url = serve(stack, case.model, folder)
        runs = {mix: (timer(url), [*MIXES[mix]] * case.times) for mix in ("base", "distinct")}
        if case.model != MODEL:  # for which `make bench` has these
            runs["w8a8"] = (
                timer(serve(stack, case.model, folder, "--quantize=w8a8")),
                MIXES["distinct"],
            )
            # In this order, each mix runs near the one that it is set against.
            for label, (mix, keys, stream) in reversed(workload.TRAFFIC.items()):
                runs[label] = timer(url, keys=keys, stream=stream), mix
            runs["single"] = timer(url), MIXES["single"]
        rates = [machine.measure()]
        for _ in range(rounds):
            for label, (own, mix) in runs.items():
                speeds[label].append(own(mix, case.new_tokens))
                print(f"{name}, {label}: {speeds[label][-1]:.1f} tokens/s", flush=True)
            rates.append(machine.measure())
    report(name, speeds, machine.best(rates))


def report(name: str, speeds: dict[str, list[float]], best: machine.Rates) -> None:
    case = CASES[name]
    spec = read_spec(locate_model(case.model))
    limits = machine.limits(spec, best, case.prompt_tokens, case.new_tokens)
    for label, own in speeds.items():
        speed = statistics.median(own)
        share = f", {speed / limits[label]:.2f} of the limit" if label in limits else ""
        print(f"{name}, {label}: a median of {speed:.1f} tokens/s{share}")
    for label, other, *_ in [*OWN_TARGETS, ("w8a8", "distinct")]:
        if label in speeds:
            ratios = sorted(a / b for a, b in zip(speeds[label], speeds[other], strict=True))
            spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
            print(f"{name}, {label} / {other}: {statistics.median(ratios):.2f} ({spread})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=3, help="of each mix, in turns")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no case is named {', '.join(unknown)}")
    for name in args.cases or CASES:
        measure(name, args.runs)


if __name__ == "__main__":
    main()
