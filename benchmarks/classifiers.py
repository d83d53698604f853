"""256 texts over 32 RoBERTa-base classifiers through the real server, beside PEFT."""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from benchmarks.workload import NAMES, RANK
from examples.local_server import local_server
from loraplex_client import AsyncClient

MODEL, NUM_TEXTS, PEFT_BATCH = "FacebookAI/roberta-base", 256, 32
Job = tuple[list[int], str]  # a text's tokens, and its adapter


def save_adapters(folder: Path) -> Any:
    """Returns PEFT's model, with all of them loaded."""
    config = peft.LoraConfig(task_type="SEQ_CLS", r=RANK, init_lora_weights=False)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    model = peft.get_peft_model(base, config, NAMES[0])
    for name in NAMES[1:]:
        model.add_adapter(name, config)
    model.save_pretrained(str(folder))
    return model.eval()


def through_server(url: str, jobs: Sequence[Job]) -> None:
    async def run() -> None:
        async with AsyncClient(url) as client:
            await asyncio.gather(*(client.classify(*job) for job in jobs))

    asyncio.run(run())


@torch.inference_mode()
def with_peft(model: Any, batches: Sequence[Sequence[Job]]) -> None:
    for batch in batches:
        texts, names = [torch.tensor(ids) for ids, _ in batch], [name for _, name in batch]
        ids = torch.nn.utils.rnn.pad_sequence(texts, True, model.config.pad_token_id)
        inputs = {"input_ids": ids, "attention_mask": ids != model.config.pad_token_id}
        if len(set(names)) == 1:
            model.set_adapter(names[0], inference_mode=True)
            model(**inputs)
        else:
            # PEFT cannot mix RoBERTa's heads, so they run one by one after a mixed encoder.
            with model.base_model._enable_peft_forward_hooks(adapter_names=names):
                states = model.roberta(**inputs).last_hidden_state
            for name, own in zip(names, states.split(1), strict=True):
                model.classifier.modules_to_save[name](own)


def texts_per_second(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return NUM_TEXTS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of each case; the median is reported")
    parser.add_argument("--no-peft", action="store_true")
    args, draw = parser.parse_args(), random.Random(0)
    texts = [
        [0, *draw.choices(range(10, 50000), k=draw.randint(14, 254)), 2] for _ in range(NUM_TEXTS)
    ]
    jobs = list(zip(texts, NAMES * (NUM_TEXTS // len(NAMES)), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        model = save_adapters(Path(folder))
        with local_server(MODEL, Path(folder), "--device=cpu") as server:
            through_server(server.url, [([0, 2], name) for name in NAMES])
            alone = [(text, NAMES[0]) for text in texts]
            cases = {"32 adapters": partial(through_server, server.url, jobs)}
            cases["one adapter"] = partial(through_server, server.url, alone)
            peers = {
                "PEFT, mixed": [jobs[i : i + PEFT_BATCH] for i in range(0, NUM_TEXTS, PEFT_BATCH)],
                "PEFT, by adapter": [[job for job in jobs if job[1] == name] for name in NAMES],
            }
            if not args.no_peft:
                cases |= {name: partial(with_peft, model, own) for name, own in peers.items()}
            runs = [[texts_per_second(run) for run in cases.values()] for _ in range(args.runs)]
    speeds = dict(zip(cases, map(statistics.median, zip(*runs, strict=True)), strict=True))
    for name, speed in speeds.items():
        print(f"{name:18}{speed:6.2f} texts/s")
    ours = speeds["32 adapters"]
    print(f"32 adapters / one: {ours / speeds['one adapter']:.2f} (target: 0.85)")
    if not args.no_peft:
        print(f"32 adapters / PEFT's better: {ours / max(map(speeds.get, peers)):.2f} (target: 2)")


if __name__ == "__main__":
    main()
