"""Hosted models' speed, in process: SmolLM2 beside its native family, and adapters on experts."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers

from benchmarks import workload
from loraplex import Engine, Request, Settings
from loraplex.loading.download import locate_model
from loraplex.models.choice import read_spec

MOE, MOE_REQUESTS, MOE_TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 16, 32


def speed(engine: Engine, mix: workload.Mix, new_tokens: int = workload.NEW_TOKENS) -> float:
    sampling, start = workload.SAMPLING | {"max_tokens": new_tokens}, time.perf_counter()
    engine.generate(
        Request(input_ids=workload.fresh_prompt(), adapter=name, sampling=sampling) for name in mix
    )
    return len(mix) * new_tokens / (time.perf_counter() - start)


def in_turns(
    cases: Mapping[str, tuple[Engine, workload.Mix]], new_tokens: int, rounds: int
) -> dict[str, float]:
    for engine, mix in cases.values():
        speed(engine, mix, 1)
    runs = [[speed(*case, new_tokens) for case in cases.values()] for _ in range(rounds)]
    medians = dict(zip(cases, map(statistics.median, zip(*runs, strict=True)), strict=True))
    print(", ".join(f"{name}: {value:.1f} tokens/s" for name, value in medians.items()))
    return medians


def beside_native(scratch: Path, rounds: int) -> None:
    workload.write_adapters(scratch)
    own = (Settings(workload.MODEL, str(scratch), model_impl=x) for x in ("native", "transformers"))
    with Engine(next(own), "cpu") as native, Engine(next(own), "cpu") as hosted:
        for name, target in (("distinct", 0.7), ("single", 0.5)):
            mix = workload.MIXES[name]
            cases = {"native": (native, mix), "hosted": (hosted, mix)}
            found = in_turns(cases, workload.NEW_TOKENS, rounds)
            ratio = found["hosted"] / found["native"]
            print(f"{name}, hosted / native: {ratio:.2f} (target: {target})")


def write_expert_adapter(folder: Path, model: Path, seed: int) -> None:
    """Of rank 16 on both of the experts' parameters, as PEFT saves target_parameters."""
    generator, tensors, spec = torch.Generator().manual_seed(seed), {}, read_spec(model)
    for bank in spec.experts:
        ranks = bank.size * workload.RANK
        for wrapper, modules in ((".base_layer", bank.ups), ("", bank.downs)):
            width = sum(module.out_features for module in bank.by_expert(modules)[0])
            for side, shape in (("A", (ranks, modules[0].in_features)), ("B", (width, ranks))):
                values = 0.02 * torch.randn(shape, generator=generator)
                tensors[f"base_model.model.{bank.name}{wrapper}.lora_{side}.weight"] = (
                    values.bfloat16()
                )
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": workload.RANK, "lora_alpha": workload.RANK}
    targets = [f"experts.{name}" for name in spec.experts[0].parameters]
    config |= {"target_modules": [], "target_parameters": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def on_experts(scratch: Path, rounds: int) -> None:
    model, names = locate_model(MOE), workload.NAMES[:MOE_REQUESTS]
    for seed, name in enumerate(names):
        write_expert_adapter(scratch / name, model, seed)
    with Engine(Settings(MOE, str(scratch), memory="3GiB", host_cache="3GiB"), "cpu") as engine:
        cases = {"base": (engine, [None] * len(names)), "distinct": (engine, names)}
        found = in_turns(cases, MOE_TOKENS, rounds)
    print(f"distinct / base: {found['distinct'] / found['base']:.2f} (target: 0.75)")

    # PEFT cannot mix such adapters in a batch, so it serves one request at a time.
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    judge, prompt = (
        peft.PeftModel.from_pretrained(base, scratch / names[0]),
        workload.fresh_prompt(),
    )
    start = time.perf_counter()
    lengths = {"min_new_tokens": MOE_TOKENS, "max_new_tokens": MOE_TOKENS}
    judge.generate(input_ids=torch.tensor([prompt]), do_sample=False, **lengths)
    theirs = MOE_TOKENS / (time.perf_counter() - start)
    print(f"PEFT: {theirs:.2f} tokens/s. Ours / PEFT: {found['distinct'] / theirs:.1f} (target: 4)")


def main() -> None:
    sections = {"native": beside_native, "experts": on_experts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sections)
    parser.add_argument("--runs", type=int, default=3, help="of each case; the median is reported")
    options = parser.parse_args()
    for name in [options.only] if options.only else sections:
        with tempfile.TemporaryDirectory() as scratch:
            sections[name](Path(scratch), options.runs)


if __name__ == "__main__":
    main()
