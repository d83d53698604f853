"""Train an adapter to answer briefly, by reinforcement, with a running Loraplex for the rollouts.

    mkdir -p runs adapters
    loraplex serve HuggingFaceTB/SmolLM2-135M-Instruct --adapters adapters --load-from runs
    python examples/reinforce.py

Each step saves the adapter, loads it into the server, and samples a group of answers to each of a
few questions. It then makes the answers that beat their group likelier, as GRPO does.
"""

import argparse
import os
import random
import statistics
import time
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import httpx
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, set_seed

BASE, NAME = "HuggingFaceTB/SmolLM2-135M-Instruct", "brief"
QUESTIONS_PER_STEP, GROUP_SIZE, MAX_TOKENS, BEST_TOKENS = 3, 8, 32, 12


class Rollout(NamedTuple):
    prompt: list[int]
    answer: list[int]
    logprobs: list[float]
    reward: float
    advantage: float


class Step(NamedTuple):
    reward: float
    first_token_seconds: float  # from the end of the save
    drift: float  # the most that a log-probability differs between the server and the trainer


def brevity(answer: list[int]) -> float:
    """It peaks at one sentence. If shorter were always better, the model would fall silent."""
    return 1 - abs(len(answer) - BEST_TOKENS) / (MAX_TOKENS - BEST_TOKENS)


def publish(http: httpx.Client, model: PeftModel, folder: Path) -> float:
    model.save_pretrained(folder, save_embedding_layers=False)
    saved = time.perf_counter()
    body = {"lora_name": NAME, "lora_path": str(folder.resolve())}
    post(http, "/v1/load_lora_adapter", body)
    post(http, "/v1/completions", {"model": NAME, "prompt": "Hi", "max_tokens": 1})
    return time.perf_counter() - saved


def post(http: httpx.Client, route: str, body: dict[str, object]) -> httpx.Response:
    if not (reply := http.post(route, json=body)).is_success:
        raise SystemExit(reply.text)
    return reply


def sample(
    http: httpx.Client, question: str, reward: Callable[[list[int]], float]
) -> list[Rollout]:
    body = {
        "model": NAME,
        "messages": [{"role": "user", "content": question}],
        "n": GROUP_SIZE,
        "max_tokens": MAX_TOKENS,
        "seed": random.getrandbits(32),
        # The gradient is right only for draws from the model's own distribution.
        "use_generation_config": False,
        "logprobs": True,
        "return_token_ids": True,
    }
    reply = post(http, "/v1/chat/completions", body).json()
    rewards = [reward(choice["token_ids"]) for choice in reply["choices"]]
    mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards) + 1e-6
    return [
        Rollout(
            reply["prompt_token_ids"],
            choice["token_ids"],
            [token["logprob"] for token in choice["logprobs"]["content"]],
            own,
            (own - mean) / spread,
        )
        for choice, own in zip(reply["choices"], rewards, strict=True)
    ]


def add_gradient(model: PeftModel, group: list[Rollout]) -> float:
    """Returns the drift. The group shares its prompt, and padding follows the answers."""
    ids = pad_sequence([torch.tensor(x.prompt + x.answer) for x in group], batch_first=True)
    answers = ids[:, len(group[0].prompt) :]
    logits = model(ids[:, :-1], logits_to_keep=answers.shape[1], use_cache=False).logits
    scores = logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]
    own = [row[: len(x.answer)] for row, x in zip(scores, group, strict=True)]
    loss = -sum(x.advantage * row.sum() for row, x in zip(own, group, strict=True))
    (loss / (GROUP_SIZE * MAX_TOKENS)).backward()
    served = torch.tensor([score for x in group for score in x.logprobs])
    return (torch.cat(own).detach() - served).abs().max().item()


def train(
    http: httpx.Client,
    base: str | Path,
    folder: Path,
    questions: list[str],
    reward: Callable[[list[int]], float] = brevity,
    learning_rate: float = 1e-3,
) -> Iterator[Step]:
    set_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], learning_rate)
    while True:
        seconds = publish(http, model, folder)
        groups = [sample(http, x, reward) for x in random.sample(questions, QUESTIONS_PER_STEP)]
        drift = max(add_gradient(model, group) for group in groups)
        optimizer.step()
        optimizer.zero_grad()
        yield Step(statistics.fmean(x.reward for group in groups for x in group), seconds, drift)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--url", default="http://127.0.0.1:9000")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the server's --load-from")
    parser.add_argument("--steps", type=int, default=16)
    args = parser.parse_args()
    examples = tomllib.loads((Path(__file__).parent / "data" / "answers.toml").read_text())
    questions = [example["question"] for example in examples["example"]]
    headers = {"authorization": f"Bearer {os.environ.get('LORAPLEX_ADMIN_KEY', 'none')}"}
    with httpx.Client(base_url=args.url, headers=headers, timeout=300, trust_env=False) as http:
        steps = train(http, BASE, args.runs / NAME, questions)
        for number, step in zip(range(1, args.steps + 1), steps, strict=False):
            print(
                f"step {number:2}: reward {step.reward:.2f}, first token "
                f"{step.first_token_seconds:.2f} s after the save, drift {step.drift:.0e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
