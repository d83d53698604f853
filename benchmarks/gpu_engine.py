"""Times the engine's decode steps on a random model of Llama 3 8B's shape. Needs 17 GB of disk."""

import gc
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch
import transformers

from benchmarks.gpu_kernels import bandwidth
from benchmarks.random_adapters import link_adapter, write_adapter
from loraplex import Engine, Request, Settings
from loraplex.models.choice import read_spec
from tests.support.tiny import save_tokenizer

PROMPT_TOKENS, NEW_TOKENS, NUM_ADAPTERS = 64, 64, 64


def write_model(folder: Path) -> int:
    """Returns the bytes that a decode step reads. Small cards get fewer layers."""
    roomy = torch.cuda.get_device_properties().total_memory > 38 * 2**30
    transformers.LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        num_hidden_layers=32 if roomy else 4,
    ).save_pretrained(folder)
    save_tokenizer(folder)
    config = read_spec(folder)
    shapes = {f"{p.name}.weight": (p.out_features, p.in_features) for p in config.projections}
    shapes["lm_head.weight"] = (config.vocab_size, config.hidden_size)
    step_bytes = 2 * sum(rows * columns for rows, columns in shapes.values())
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"]
    shapes |= {f"{m.name}.weight": (m.in_features,) for m in config.modules if m.is_norm}
    for name, shape in shapes.items():
        values = torch.randn(shape, device="cuda", dtype=torch.bfloat16) * shape[-1] ** -0.5
        safetensors.torch.save_file({name: values + (len(shape) == 1)}, folder / name)
    index = {"weight_map": {name: name for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return step_bytes


def run(engine: Engine, adapters: list[str | None]) -> tuple[float, float]:
    """The median step's seconds, and output tokens per second over the whole run."""
    sampling = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    start, steps, left = time.perf_counter(), [], len(adapters)
    for adapter in adapters:
        prompt = random.choices(range(128256), k=PROMPT_TOKENS)
        engine.submit(Request(input_ids=prompt, adapter=adapter, sampling=sampling))
    while left:
        before = time.perf_counter()
        for update in engine.step():
            if update.error:
                raise update.error
            left -= 1
        steps.append(time.perf_counter() - before)
    return statistics.median(steps), len(adapters) * NEW_TOKENS / (time.perf_counter() - start)


def main() -> None:
    rate = bandwidth()
    with tempfile.TemporaryDirectory() as scratch:
        model, adapters = Path(scratch, "model"), Path(scratch, "adapters")
        model_bytes = write_model(model)
        write_adapter(adapters / "0", model, rank=16, seed=0)
        for i in range(1, NUM_ADAPTERS):
            link_adapter(adapters / str(i), adapters / "0", 32 + i / 100)
        adapter_bytes = (adapters / "0" / "adapter_model.safetensors").stat().st_size
        mixes = {
            "1 request, base": [None],
            "1 request, 1 adapter": ["0"],
            "64 requests, base": [None] * 64,
            "64 requests, 1 adapter": ["0"] * 64,
            "64 requests, 64 adapters": [str(i) for i in range(64)],
        }
        print(
            f"A random model of {model_bytes / 1e9:.1f} GB a step, in bf16, with rank-16 adapters"
        )
        for off in ((), ("joined-lora",), ("run-ahead",), ("joined-lora", "run-ahead")):
            print(f"\nTurned off: {', '.join(off) or 'nothing'}")
            settings = Settings(model, adapters, memory="8GiB", host_cache="6GiB", disable=off)
            with Engine(settings, "cuda") as engine:
                token_bytes = engine.info()["page_bytes"] / 16
                for name, mix in mixes.items():
                    run(engine, mix)
                    step, speed = run(engine, mix)
                    size = model_bytes + adapter_bytes * len(set(mix) - {None})
                    size += len(mix) * (PROMPT_TOKENS + NEW_TOKENS / 2) * token_bytes
                    print(
                        f"{name:25} {step * 1e3:5.2f} ms a step, {size / rate / step:.2f} of what "
                        f"the bytes allow; {speed:5.0f} tokens/s with prefill",
                        flush=True,
                    )
            del engine
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
