"""The standard workload through the real server, beside PEFT's own mixed batch."""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import peft
import psutil
import torch
import transformers

from benchmarks import workload
from benchmarks.workload import MIXES, NEW_TOKENS
from examples.local_server import local_server
from loraplex_client import AsyncClient


async def time_loraplex(url: str, runs: int) -> dict[str, float]:
    async with AsyncClient(url) as client:

        async def run(adapters: list[str | None]) -> float:
            start = time.perf_counter()
            answers = await asyncio.gather(
                *(
                    client.generate(workload.fresh_prompt(), a, **workload.SAMPLING)
                    for a in adapters
                )
            )
            return sum(len(answer.token_ids) for answer in answers) / (time.perf_counter() - start)

        await run(MIXES["distinct"])
        # The mixes take turns, so that a slow spell of the machine touches them all.
        rounds = [
            {mix: await run(adapters) for mix, adapters in MIXES.items()} for _ in range(runs)
        ]
    return {mix: statistics.median(speeds[mix] for speeds in rounds) for mix in MIXES}


def time_peft(folder: Path) -> dict[str, float]:
    base = transformers.AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=torch.float32)
    first, *others = workload.NAMES
    model = peft.PeftModel.from_pretrained(base, folder / first, adapter_name=first)
    for name in others:
        model.load_adapter(folder / name, adapter_name=name)

    def run(adapters: list[str | None], new_tokens: int) -> float:
        prompts = torch.tensor([workload.fresh_prompt() for _ in adapters])
        start = time.perf_counter()
        model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            adapter_names=[adapter or "__base__" for adapter in adapters],
            do_sample=False,
            max_new_tokens=new_tokens,
            min_new_tokens=new_tokens,
        )
        return len(adapters) * new_tokens / (time.perf_counter() - start)

    run(MIXES["distinct"], 2)
    return {mix: run(adapters, NEW_TOKENS) for mix, adapters in MIXES.items()}


def peak_memory(pid: int) -> int:
    """The sum of each process's peak resident set, which counts shared libraries more than once."""
    root = psutil.Process(pid)
    statuses = (Path(f"/proc/{p.pid}/status").read_text() for p in [root, *root.children(True)])
    return sum(int(status.split("VmHWM:")[1].split()[0]) * 1024 for status in statuses)


async def fill_pool(url: str) -> None:
    """Touches the whole pool, which the standard workload alone does not."""
    async with AsyncClient(url) as client:
        info = await client.info()
        length = 16 * info["pages"] // 64
        prompts = [
            workload.fresh_prompt() * (length // workload.PROMPT_TOKENS + 1) for _ in range(64)
        ]
        await asyncio.gather(*(client.generate(p, max_tokens=64, ignore_eos=True) for p in prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of each mix; the median is reported")
    parser.add_argument("--no-peft", action="store_true", help="measure only Loraplex's speed")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        workload.write_adapters(Path(scratch))
        with local_server(workload.MODEL, Path(scratch), "--memory=1GiB", "--device=cpu") as server:
            speeds = {"Loraplex": asyncio.run(time_loraplex(server.url, args.runs))}
            memory = peak_memory(server.pid)
            if not args.no_peft:
                asyncio.run(fill_pool(server.url))
                full_memory = peak_memory(server.pid)
        if not args.no_peft:
            speeds["PEFT"] = time_peft(Path(scratch))

    print(f"\n{'output tokens/s':16}" + "".join(f"{mix:>10}" for mix in MIXES))
    for name, row in speeds.items():
        print(f"{name:16}" + "".join(f"{row[mix]:10.0f}" for mix in MIXES))
    ours = speeds["Loraplex"]
    print(f"\ndistinct / our base: {ours['distinct'] / ours['base']:.2f} (target: 0.7 or more)")
    print(f"server's peak memory: {memory / 1e9:.2f} GB (target: under 2.5)")
    if not args.no_peft:
        print(f"  and with the pool then filled: {full_memory / 1e9:.2f} GB")
        ratio = ours["distinct"] / speeds["PEFT"]["distinct"]
        print(f"distinct / PEFT's: {ratio:.1f} (target: 6 or more)")


if __name__ == "__main__":
    main()
