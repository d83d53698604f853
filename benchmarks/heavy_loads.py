"""Ways for one tenant to keep a server busy, as calls to the gateway."""

import random
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.workload import VOCAB_SIZE, fresh_prompt

HEAVY, WARM, PINNED = "heavy", "warm", "pinned"
LARGE = [f"large-{i}" for i in range(5)]  # the host cache has no room for them all
COLD = [f"cold-{i}" for i in range(200)]
END_OF_SEQUENCE = 2

Body = dict[str, Any]


class Load(NamedTuple):
    """Each caller sends its next body as soon as the last is answered."""

    title: str
    callers: int
    body: Callable[[int], Body]  # given the caller's number
    route: str = "/v1/completions"
    # The samples that must be running before and after a probe for it to count. With none, the
    # load's calls are too brief for that, and some must have ended during the probes instead.
    running: int = 1
    probes: tuple[str, ...] = ("short request",)
    leaves_early: bool = False  # after the first bytes


def completion(prompt: Any = None, **fields: Any) -> Body:
    body = {"model": HEAVY, "prompt": prompt or fresh_prompt(8), "max_tokens": 256}
    return body | {"ignore_eos": True} | fields


def _many_prompts(**fields: Any) -> Body:
    return completion([fresh_prompt(8) for _ in range(256)], **fields)


def _word(length: int) -> str:
    return "".join(random.choices(string.ascii_lowercase, k=length))


def _schema() -> Body:
    properties = {_word(12): {"type": "string", "maxLength": 200} for _ in range(1000)}
    return {"type": "object", "properties": properties, "required": [*properties]}


_TEXT = {"model": HEAVY, "prompt": ("The quick brown foxes jumped over something. " * 11_000)}
_LISTS = {
    "stop": [_word(64) for _ in range(256)],
    "logit_bias": dict.fromkeys(map(str, range(100, VOCAB_SIZE)), 1),
}
_REGEX = {"regex": "[a-z ]{2000}", "max_tokens": 64}
CONTROLS = ("short request", "/v1/models", "small /tokenize")

ALONE = Load("nothing", 0, lambda _: {}, running=0, probes=CONTROLS)
PLAIN = Load(
    "32 plain greedy requests", 32, lambda _: completion(temperature=0), running=16, probes=CONTROLS
)
LOADS = [
    Load("`n` of 128", 1, lambda _: completion(n=128), running=64),
    Load("`n` of 128 with `top_p` 0.9", 1, lambda _: completion(n=128, top_p=0.9), running=64),
    Load("256 prompts with a `regex`", 1, lambda _: _many_prompts(**_REGEX)),
    Load("256 prompts with a `regex` and `n` of 4", 1, lambda _: _many_prompts(n=4, **_REGEX)),
    Load(
        "256 prompts with 100 `logprobs`", 1, lambda _: _many_prompts(max_tokens=32, logprobs=100)
    ),
    Load("8 calls of `/tokenize` with 495 kB", 8, lambda _: _TEXT, "/tokenize", 0, CONTROLS),
    Load("64 calls of `/tokenize` with 495 kB", 64, lambda _: _TEXT, "/tokenize", 0, CONTROLS),
    Load(
        "5 long requests whose adapters overfill the host cache",
        len(LARGE),
        lambda caller: completion(model=LARGE[caller], max_tokens=8000, temperature=0),
        probes=("short request", "short request, pinned", "short request, cold"),
    ),
    Load(
        "8 runs of end-of-sequence ids with `ignore_eos`",
        8,
        lambda _: completion(max_tokens=8000, logit_bias={END_OF_SEQUENCE: 100}, temperature=0),
    ),
    Load("8 prompts of 6,000 tokens", 8, lambda _: completion(fresh_prompt(6000), max_tokens=1)),
    Load(
        "4 prompts of 2,000 tokens with `echo` and 20 `logprobs`",
        4,
        lambda _: completion(fresh_prompt(2000), max_tokens=1, echo=True, logprobs=20),
    ),
    Load(
        "16 requests with 256 `stop` strings and 49,000 biases",
        16,
        lambda _: completion(max_tokens=64, **_LISTS),
    ),
    Load("16 schemas of 1,000 properties", 16, lambda _: completion(json_schema=_schema())),
    Load("a stream with `n` of 128", 1, lambda _: completion(n=128, stream=True), running=64),
    Load(
        "32 callers who leave at their first token",
        32,
        lambda _: completion(stream=True),
        running=0,
        leaves_early=True,
    ),
    Load(
        "8 callers who ask for 200 cold adapters",
        8,
        lambda _: completion(model=random.choice(COLD), max_tokens=8),
        running=0,
    ),
]
