"""Lays out the engine's answers as OpenAI's choices, whole or as the chunks of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, NamedTuple

from loraplex_client.gateway.fields import Asked
from loraplex_client.gateway.tool_calls import CallReader
from loraplex_client.inputs import count_samples
from loraplex_client.results import Alternatives, Completion

Json = dict[str, Any]
# OpenAI's stand-in for minus infinity, which JSON lacks.
_LEAST = -9999.0


class Echo(NamedTuple):
    text: str
    first_token: str  # which has no score, and so no entry


class Reply(ABC):
    prefix: str
    kinds: tuple[str, str]  # whole, and streamed

    def __init__(self, asked: Asked, model: str) -> None:
        self.asked = asked
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.kinds[asked.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._prompts: dict[int, tuple[int, int]] = {}  # tokens, and those that were cached
        self._num_output = 0
        self._fingerprint: str | None = None

    def choices(self, prompt: int, piece: Completion) -> list[Json]:
        """What that piece adds. Unstreamed, it is one whole choice."""
        if not piece.index or prompt not in self._prompts:
            self._prompts[prompt] = piece.num_input_tokens, piece.num_cached_tokens
        self._num_output += 0 if self.asked.only_echo else len(piece.token_ids)
        self._fingerprint = piece.adapter_digest[:16] or None
        index = prompt * count_samples(self.asked.options) + piece.index
        return [{"index": index, **choice} for choice in self._lay_out(prompt, index, piece)]

    def body(self, choices: list[Json], *, with_usage: bool) -> Json:
        body = self._head | {"system_fingerprint": self._fingerprint, "choices": choices}
        if not with_usage:
            return body | ({"usage": None} if self.asked.wants_usage else {})
        tokens, cached = map(sum, zip(*self._prompts.values(), strict=True))
        usage = {
            "prompt_tokens": tokens,
            "completion_tokens": self._num_output,
            "total_tokens": tokens + self._num_output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return body | {"usage": usage}

    @abstractmethod
    def _lay_out(self, prompt: int, index: int, piece: Completion) -> list[Json]: ...


class TextReply(Reply):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, asked: Asked, model: str, echoes: list[Echo]) -> None:
        super().__init__(asked, model)
        self._echoes = echoes
        self._prompt_scores: dict[int, list[Any]] = {}  # only the first sample brings them
        self._offsets: dict[int, int] = {}

    def _lay_out(self, prompt: int, index: int, piece: Completion) -> list[Json]:
        text, entries, reason = piece.text, list[Any](piece.logprobs or []), piece.finish_reason
        if self.asked.only_echo:
            text, entries, reason = "", [], "length"
        if piece.prompt_logprobs:
            self._prompt_scores[prompt] = piece.prompt_logprobs
        if self._echoes and index not in self._offsets:
            text = self._echoes[prompt].text + text
            entries = self._prompt_scores.get(prompt, []) + entries
        offset = self._offsets.setdefault(index, 0)
        choice: Json = {"text": text, "logprobs": None, "finish_reason": reason}
        if piece.logprobs is not None:
            rows = []
            for entry in entries:
                token, score = _own(entry) if entry else (self._echoes[prompt].first_token, None)
                others = entry and _by_text(entry)
                rows.append((token, score, others, offset))
                offset += len(token)
            names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
            choice["logprobs"] = {name: [row[i] for row in rows] for i, name in enumerate(names)}
            self._offsets[index] = offset
        return [choice]


class ChatReply(Reply):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, asked: Asked, model: str) -> None:
        super().__init__(asked, model)
        self._readers = defaultdict[int, CallReader](
            lambda: CallReader(asked.tool_names, asked.max_calls)
        )

    def _lay_out(self, prompt: int, index: int, piece: Completion) -> list[Json]:
        is_first, reader = index not in self._readers, self._readers[index]
        content, calls, reason = piece.text, list[Json](), piece.finish_reason
        if self.asked.tool_names:
            content, calls = reader.read(content, last=reason is not None)
        if reason == "stop" and reader.num_calls:
            reason = "tool_calls"
        choice: Json = {"logprobs": self._scores(piece), "finish_reason": reason}
        if not self.asked.stream:
            message: Json = {"role": "assistant", "content": content or (None if calls else "")}
            message |= {"refusal": None, **({"tool_calls": _merged(calls)} if calls else {})}
            return [choice | {"message": message}]
        delta = {
            key: value for key, value in (("content", content), ("tool_calls", calls)) if value
        }
        opening = {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        has_news = bool(delta or reason or choice["logprobs"])
        return [opening] * is_first + [choice | {"delta": delta}] * has_news

    def _scores(self, piece: Completion) -> Json | None:
        def entry(token: str, score: float) -> Json:
            data = None if "\ufffd" in token else list(token.encode())
            return {"token": token, "logprob": score, "bytes": data}

        if piece.logprobs is None:
            return None
        count = self.asked.options["logprobs"]
        content = [
            entry(*_own(each)) | {"top_logprobs": [entry(*x) for x in _ranked(each)[:count]]}
            for each in piece.logprobs
        ]
        return {"content": content, "refusal": None}


def _own(entry: Alternatives) -> tuple[str, float]:
    """The engine lists a token's own score first."""
    return _ranked(dict([next(iter(entry.items()))]))[0]


def _ranked(entry: Alternatives) -> list[tuple[str, float]]:
    scores = sorted(entry.values(), key=lambda score: score["rank"])
    return [(score["decoded_token"], max(score["logprob"], _LEAST)) for score in scores]


def _by_text(entry: Alternatives) -> dict[str, float]:
    """Of two tokens with one text, the likelier is kept."""
    scores: dict[str, float] = {}
    for token, score in _ranked(entry):
        scores.setdefault(token, score)
    return scores


def _merged(deltas: list[Json]) -> list[Json]:
    calls: list[Json] = []
    for delta in deltas:
        if delta.pop("index") == len(calls):
            calls.append(delta)
        else:
            calls[-1]["function"]["arguments"] += delta["function"]["arguments"]
    return calls
