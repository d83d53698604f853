"""The standard workload through the real server, on 4-bit weights beside bf16."""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import peers, workload
from benchmarks.workload import MIXES, MODEL
from examples.local_server import local_server
from loraplex.loading.download import locate_model
from tests.support import quantized
from tests.support.tiny import Tiny

PLAIN, PEER = "bf16", "llama.cpp Q4_0"
CHECKPOINTS = {
    "bitsandbytes": partial(quantized.bnb_4bit, double=True),
    "GPTQ": partial(quantized.gptq, size=64),
}
TARGETS = {"single": 1.4, "distinct": 0.9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each mix; the median is reported")
    parser.add_argument("--adapters", type=Path, help="keep the adapters here, for the peer")
    parser.add_argument("--llama-cpp-q4", metavar="URL")
    args = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workload.write_adapters(folder := args.adapters or scratch)
        cases = {PLAIN: [MODEL], "--quantize nf4": [MODEL, "--quantize=nf4"]}
        for name, write in CHECKPOINTS.items():
            plain = Tiny(locate_model(MODEL), folder)
            cases[name] = [str(quantized.quantise(plain, scratch / f".{name}", write).model)]
        timers = {}
        for name, (model, *flags) in cases.items():
            server = local_server(model, folder, "--memory=1GiB", "--device=cpu", *flags)
            timers[name] = workload.loraplex_timer(stack.enter_context(server).url)
        if args.llama_cpp_q4:
            timers[PEER] = peers.llama_cpp_timer(args.llama_cpp_q4)

        for mix, target in TARGETS.items():
            own = {name: timer for name, timer in timers.items() if name != PEER or mix == "single"}
            for timer in own.values():
                timer(MIXES[mix], 2)
            runs = [[timer(MIXES[mix]) for timer in own.values()] for _ in range(args.runs)]
            speeds = dict(zip(own, map(statistics.median, zip(*runs, strict=True)), strict=True))
            print(f"\n{mix} (target: {target} of {PLAIN})")
            for name, speed in speeds.items():
                print(f"  {name:16}{speed:6.0f} tokens/s{speed / speeds[PLAIN]:6.2f}", flush=True)


if __name__ == "__main__":
    main()
