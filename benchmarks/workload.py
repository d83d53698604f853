"""The standard workload: 32 requests at once, each 64 random tokens in and 64 greedy tokens out."""

import random
from pathlib import Path

from benchmarks.random_adapters import write_adapter
from loraplex.models.download import locate_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_REQUESTS, PROMPT_TOKENS, NEW_TOKENS, RANK = 32, 64, 64, 16
VOCAB_SIZE = 49152
SAMPLING = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}

NAMES = [f"adapter-{i}" for i in range(NUM_REQUESTS)]
MIXES: dict[str, list[str | None]] = {
    "base": [None] * NUM_REQUESTS,
    "one": [NAMES[0]] * NUM_REQUESTS,
    "distinct": [*NAMES],
    "single": [NAMES[0]],
}


def write_adapters(folder: Path) -> None:
    model = locate_model(MODEL)
    for seed, name in enumerate(NAMES):
        write_adapter(folder / name, model, RANK, seed)


def fresh_prompt() -> list[int]:
    return random.choices(range(100, VOCAB_SIZE), k=PROMPT_TOKENS)
