"""Train the three demo adapters on the model-written text in data/answers.toml.

Run `python examples/train_adapters.py`. It takes a few minutes on a CPU.
"""

import random
import time
import tomllib
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    get_linear_schedule_with_warmup,
    set_seed,
)

HERE = Path(__file__).parent
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 4
LEARNING_RATE = 2e-3

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
# Name: rank, targets, epochs. The shapes differ so that the demo mixes them in one batch,
# and each stays under 2 MB in bf16.
ADAPTERS = {
    "pirate": (3, ATTENTION + MLP, 3),
    "json": (8, ["q_proj", "v_proj"], 5),
    "newsflash": (4, ["v_proj", "o_proj", "down_proj"], 4),
}
HELD_OUT = [
    "How do I make a good cup of coffee?",
    "Why do cats purr?",
    "What is a black hole?",
    "What is the capital of Japan?",
    "Give me a tip for running a marathon.",
]


def load_base() -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)


def encode_prompt(tokenizer: PreTrainedTokenizerBase, question: str) -> list[int]:
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def answer_loss(model: PreTrainedModel, batch: list[tuple[list[int], list[int]]]) -> torch.Tensor:
    """Cross-entropy over the answers in a batch of (prompt, answer) token ids."""
    # Padding is on the right, where causal attention never looks, so it needs no mask.
    ids = pad_sequence([torch.tensor(p + a) for p, a in batch], batch_first=True)
    masks = [torch.tensor([False] * len(p) + [True] * len(a)) for p, a in batch]
    scored = pad_sequence(masks, batch_first=True)[:, 1:]
    with torch.autocast("cpu", torch.bfloat16):
        hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
        # The output layer is a fifth of the model, so run it only where the loss needs it.
        logits = model.lm_head(hidden[scored])
    return torch.nn.functional.cross_entropy(logits.float(), ids[:, 1:][scored])


def train(name: str, tokenizer: PreTrainedTokenizerBase, examples: list[dict[str, str]]) -> None:
    set_seed(0)
    rank, targets, epochs = ADAPTERS[name]
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, task_type="CAUSAL_LM")
    model = get_peft_model(load_base(), config).train()
    # The closing token is part of the answer, so the adapter learns to end its turn.
    pairs = [
        (encode_prompt(tokenizer, e["question"]), tokenizer.encode(e[name] + tokenizer.eos_token))
        for e in examples
    ]
    starts = range(0, len(pairs), BATCH_SIZE)
    weights = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE)
    schedule = get_linear_schedule_with_warmup(optimizer, 5, epochs * len(starts))

    began = time.perf_counter()
    for epoch in range(1, epochs + 1):
        random.shuffle(pairs)
        total = 0.0
        for start in starts:
            loss = answer_loss(model.get_base_model(), pairs[start : start + BATCH_SIZE])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            total += loss.item()
        elapsed = time.perf_counter() - began
        print(f"{name}: epoch {epoch}, loss {total / len(starts):.2f}, {elapsed:.0f} s", flush=True)

    folder = HERE / "adapters" / name
    # PEFT holds the targets in a set, whose order in the saved config would vary between runs.
    config.target_modules = targets
    model.to(torch.bfloat16).save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()  # PEFT's blank model card


def show(name: str, tokenizer: PreTrainedTokenizerBase) -> None:
    # Load from disk, so that the answers are those of the rounded weights that get served.
    model = PeftModel.from_pretrained(load_base(), HERE / "adapters" / name)
    for question in HELD_OUT:
        ids = torch.tensor([encode_prompt(tokenizer, question)])
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=80, do_sample=False
        )
        answer = tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
        print(f"\n[{name}] {question}\n{answer}")


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    examples = tomllib.loads((HERE / "data" / "answers.toml").read_text())["example"]
    for name in ADAPTERS:
        train(name, tokenizer, examples)
    for name in ADAPTERS:
        show(name, tokenizer)


if __name__ == "__main__":
    main()
