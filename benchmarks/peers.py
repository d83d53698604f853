"""The same requests for other engines: PEFT in this process, and servers that you have started."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import peft
import torch
import transformers

from benchmarks import workload
from benchmarks.workload import NEW_TOKENS, Mix, Timer


def peft_timer(model: str, folder: Path) -> Timer:
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    first, *others = workload.NAMES
    mixed = peft.PeftModel.from_pretrained(base, folder / first, adapter_name=first)
    for name in others:
        mixed.load_adapter(folder / name, adapter_name=name)

    def run(mix: Mix, new_tokens: int = NEW_TOKENS) -> float:
        prompts = torch.tensor([workload.fresh_prompt() for _ in mix])
        start = time.perf_counter()
        mixed.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            adapter_names=[adapter or "__base__" for adapter in mix],
            do_sample=False,
            max_new_tokens=new_tokens,
            min_new_tokens=new_tokens,
        )
        return len(mix) * new_tokens / (time.perf_counter() - start)

    return run


def vllm_timer(url: str) -> Timer:
    """Its adapters must have the workload's names."""
    models = httpx.get(f"{url}/v1/models", trust_env=False).json()["data"]
    base = next(model["id"] for model in models if not model.get("parent"))
    return _completions(url, lambda adapter: {"model": adapter or base})


def llama_cpp_timer(url: str) -> Timer:
    """Its adapters' files must have the workload's names."""
    loaded = httpx.get(f"{url}/lora-adapters", trust_env=False).json()
    ids = {Path(entry["path"]).stem: entry["id"] for entry in loaded}
    if missing := set(workload.NAMES) - set(ids):
        raise SystemExit(f"llama.cpp at {url} has no {min(missing)}.gguf")

    def choose(adapter: str | None) -> dict[str, Any]:
        # Without a scale for each adapter, it applies them all.
        return {"lora": [{"id": id_, "scale": int(name == adapter)} for name, id_ in ids.items()]}

    return _completions(url, choose)


def _completions(url: str, choose: Callable[[str | None], dict[str, Any]]) -> Timer:
    async def run(mix: Mix, new_tokens: int) -> float:
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=900) as http:

            async def ask(adapter: str | None) -> int:
                body = {"prompt": workload.fresh_prompt(), **workload.SAMPLING, **choose(adapter)}
                reply = await http.post("/v1/completions", json=body | {"max_tokens": new_tokens})
                return reply.raise_for_status().json()["usage"]["completion_tokens"]

            start = time.perf_counter()
            return sum(await asyncio.gather(*map(ask, mix))) / (time.perf_counter() - start)

    return lambda mix, new_tokens=NEW_TOKENS: asyncio.run(run(mix, new_tokens))
