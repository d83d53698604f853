"""The standard workload: 32 requests at once, each 64 random tokens in and 64 greedy tokens out."""

import asyncio
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from benchmarks.random_adapters import write_adapter
from loraplex.loading.download import locate_model
from loraplex_client import AsyncClient

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_REQUESTS, PROMPT_TOKENS, NEW_TOKENS, RANK = 32, 64, 64, 16
VOCAB_SIZE = 49152
SAMPLING = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}

Mix = Sequence[str | None]  # each request's adapter
NAMES = [f"adapter-{i}" for i in range(NUM_REQUESTS)]
MIXES: dict[str, Mix] = {
    "base": [None] * NUM_REQUESTS,
    "one": [NAMES[0]] * NUM_REQUESTS,
    "distinct": NAMES,
    "single": [NAMES[0]],
}
# What people send besides: each has a mix, more sampling keys, and whether it is streamed.
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}
TRAFFIC: dict[str, tuple[Mix, dict[str, float], bool]] = {
    "four": (NAMES[:4], {}, False),
    "streamed": (NAMES, {}, True),
    "sampled": (NAMES, SAMPLED, False),
}


class Timer(Protocol):
    def __call__(self, mix: Mix, new_tokens: int = NEW_TOKENS) -> float:
        """Sends those requests at once, and returns the output tokens each second."""


def write_adapters(folder: Path, model: str = MODEL) -> None:
    located = locate_model(model)
    for seed, name in enumerate(NAMES):
        if not (folder / name).exists():
            write_adapter(folder / name, located, RANK, seed)


def fresh_prompt(length: int = PROMPT_TOKENS) -> list[int]:
    return random.choices(range(100, VOCAB_SIZE), k=length)


def loraplex_timer(
    url: str,
    prompt_tokens: int = PROMPT_TOKENS,
    keys: dict[str, float] | None = None,
    stream: bool = False,
) -> Timer:
    async def ask(client: AsyncClient, adapter: str | None, new_tokens: int) -> int:
        prompt = fresh_prompt(prompt_tokens)
        sampling = SAMPLING | (keys or {}) | {"max_tokens": new_tokens}
        if not stream:
            return len((await client.generate(prompt, adapter, **sampling)).token_ids)
        return sum([len(own.token_ids) async for own in client.stream(prompt, adapter, **sampling)])

    async def run(mix: Mix, new_tokens: int) -> float:
        async with AsyncClient(url) as client:
            await client.is_ready()
            start = time.perf_counter()
            counts = await asyncio.gather(*(ask(client, adapter, new_tokens) for adapter in mix))
            return sum(counts) / (time.perf_counter() - start)

    return lambda mix, new_tokens=NEW_TOKENS: asyncio.run(run(mix, new_tokens))
