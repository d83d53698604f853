"""The standard workload on larger models, with more requests, and with longer prompts.

Arguments choose among the cases.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import machine, workload
from benchmarks.workload import MIXES, MODEL, PROMPT_TOKENS
from examples.local_server import local_server
from loraplex.loading.download import locate_model
from loraplex.models.choice import read_spec

# name: the model, times the requests, times the prompt length
CASES = {
    "SmolLM2-360M": ("HuggingFaceTB/SmolLM2-360M-Instruct", 1, 1),
    "SmolLM2-1.7B": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 1, 1),
    "320 requests": (MODEL, 10, 1),
    "640-token prompts": (MODEL, 1, 10),
}


def main() -> None:
    for name in sys.argv[1:] or CASES:
        model, more, longer = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            workload.write_adapters(Path(scratch), model)
            with local_server(model, Path(scratch), "--device=cpu") as server:
                timer = workload.loraplex_timer(server.url, longer * PROMPT_TOKENS)
                workload.loraplex_timer(server.url)(MIXES["distinct"], 2)
                rates = [machine.measure()]
                speeds = {mix: timer([*MIXES[mix]] * more) for mix in ("base", "distinct")}
                if more == longer == 1:
                    speeds["single"] = timer(MIXES["single"])
                    for mix, (adapters, keys, stream) in workload.TRAFFIC.items():
                        own = workload.loraplex_timer(server.url, keys=keys, stream=stream)
                        print(f"{name}, {mix}: {own(adapters):.1f} tokens/s")
                rates.append(machine.measure())
        mean = machine.Rates(*map(statistics.mean, zip(*rates, strict=True)))
        limits = machine.limits(read_spec(locate_model(model)), mean, longer * PROMPT_TOKENS)
        figures = [
            f"{mix} {x:.1f} ({x / limits[mix]:.2f} of the limit)" for mix, x in speeds.items()
        ]
        ratio = speeds["distinct"] / speeds["base"]
        print(f"{name}: {', '.join(figures)}; distinct / base {ratio:.2f}")


if __name__ == "__main__":
    main()
