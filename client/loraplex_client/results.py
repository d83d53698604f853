"""Answers, and how they are read from a response's tensors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loraplex_client.errors import InvalidArgumentError, UnreachableError

# A response's tensors by name, each flattened, with strings decoded.
Tensors = Mapping[str, list[Any]]

# {token id: {"logprob": ..., "rank": ..., "decoded_token": ...}}
Alternatives = dict[int, dict[str, Any]]
# Tensors with an element for each sample, which are left out if all are empty.
_SOMETIMES = ("thinking", "num_thinking_tokens", "stop_string")


@dataclass(frozen=True)
class Completion:
    """A whole sample or, in a stream, what is new in it."""

    text: str
    token_ids: list[int]
    index: int  # which of the `n` samples
    finish_reason: str | None  # "stop" or "length", once the sample has ended
    token_logprobs: list[float] | None
    logprobs: list[Alternatives] | None
    prompt_logprobs: list[Alternatives | None] | None
    adapter_digest: str
    num_input_tokens: int
    num_cached_tokens: int
    adapter_version: str = ""  # such as support@4, if the adapter has versions
    prompt_token_ids: list[int] | None = None  # once, with return_prompt_ids
    thinking: str = ""  # with separate_thinking
    num_thinking_tokens: int = 0  # of `token_ids`
    stop_string: str = ""  # which has ended it
    call_format: str = ""  # with tools, the one that the chat template uses


@dataclass(frozen=True)
class Prediction:
    """A classifier's verdict on a text, or on one token."""

    label: str  # the likeliest
    probs: list[float]
    logits: list[float]  # a reward model's score is its one logit
    span: tuple[int, int] | None = None  # a token's characters in its text


@dataclass(frozen=True)
class Classification:
    labels: list[str]  # of all the classes
    rows: list[Prediction]  # one, or one for each token
    adapter_digest: str
    num_input_tokens: int

    @property
    def label(self) -> str:
        return self._only.label

    @property
    def probs(self) -> list[float]:
        return self._only.probs

    @property
    def logits(self) -> list[float]:
        return self._only.logits

    @property
    def _only(self) -> Prediction:
        if self.rows[0].span is not None:
            raise InvalidArgumentError("this adapter classifies each token: read `rows`")
        return self.rows[0]


def read_classification(tensors: Tensors) -> Classification:
    labels, offsets, rows = tensors["labels"], tensors.get("offsets"), []
    for row, start in enumerate(range(0, len(tensors["logits"]), len(labels))):
        logits, probs = (tensors[name][start : start + len(labels)] for name in ("logits", "probs"))
        span = (offsets[2 * row], offsets[2 * row + 1]) if offsets else None
        rows.append(Prediction(labels[logits.index(max(logits))], probs, logits, span))
    return Classification(
        labels, rows, tensors["adapter_digest"][0], tensors["num_input_tokens"][0]
    )


def only_response(responses: list[Tensors]) -> Tensors:
    if not responses:
        raise UnreachableError("the server closed the call without an answer")
    return responses[0]


def read_completions(tensors: Tensors) -> list[Completion]:
    completions, start = [], 0
    prompt_logprobs = _alternatives(tensors, "prompt_logprobs", 0)  # which the samples share
    for i, (text, count) in enumerate(
        zip(tensors["text_output"], tensors["num_output_tokens"], strict=True)
    ):
        own, start = slice(start, start + count), start + count
        completions.append(
            Completion(
                text=text,
                token_ids=tensors["token_ids"][own],
                index=tensors["index"][0] + i,
                finish_reason=tensors["finish_reason"][i] if "finish_reason" in tensors else None,
                token_logprobs=tensors["token_logprobs"][own] if "logprobs" in tensors else None,
                logprobs=_alternatives(tensors, "logprobs", i),
                prompt_logprobs=prompt_logprobs,
                adapter_digest=tensors["adapter_digest"][0],
                num_input_tokens=tensors["num_input_tokens"][0],
                num_cached_tokens=tensors["num_cached_tokens"][0],
                adapter_version=tensors.get("adapter_version", [""])[0],
                prompt_token_ids=tensors.get("prompt_token_ids"),
                call_format=tensors.get("call_format", [""])[0],
                **{name: tensors[name][i] for name in _SOMETIMES if name in tensors},
            )
        )
    return completions


class StreamReader:
    """Notices a stream that ends before its samples do, which must not pass for a short answer."""

    def __init__(self, num_samples: int) -> None:
        self._unfinished = num_samples

    def read(self, tensors: Tensors) -> Completion:
        (completion,) = read_completions(tensors)
        return self.note(completion)

    def note(self, completion: Completion) -> Completion:
        self._unfinished -= completion.finish_reason is not None
        return completion

    def end(self) -> None:
        if self._unfinished > 0:
            raise UnreachableError("the stream ended before the answer did")


def _alternatives(tensors: Tensors, name: str, index: int) -> list[Any] | None:
    if name not in tensors:
        return None
    # Unlike a pass afterwards, a hook lets other threads run while a million scores are read.
    return json.loads(tensors[name][index], object_hook=_by_token_id)


def _by_token_id(members: dict[str, Any]) -> dict[Any, Any]:
    return members if "logprob" in members else {int(key): x for key, x in members.items()}
