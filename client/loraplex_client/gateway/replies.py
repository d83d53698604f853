"""Lays out the engine's answers as OpenAI's choices, whole or as the chunks of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from loraplex_client.gateway.answers.events import Event
from loraplex_client.gateway.answers.reader import AnswerReader
from loraplex_client.gateway.fields import CompletionRequest
from loraplex_client.gateway.offsets import Offsets
from loraplex_client.inputs import count_samples
from loraplex_client.results import Alternatives, Completion

Json = dict[str, Any]
# OpenAI's stand-in for minus infinity, which JSON lacks.
_LEAST = -9999.0


class _Score(NamedTuple):
    token: str
    logprob: float
    data: bytes
    token_id: int


class Echo(NamedTuple):
    text: str
    first_token: str  # which has no score, and so no entry
    num_tokens: int
    first_id: int = 0


class Reply(ABC):
    prefix: str
    kinds: tuple[str, str]  # whole, and streamed

    def __init__(self, asked: CompletionRequest, model: str) -> None:
        self.asked = asked
        self._head: Json = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.kinds[asked.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._prompts: dict[int, tuple[int, int]] = {}  # tokens, and those that were cached
        self._num_output = self._num_thinking = 0
        self._fingerprint: str | None = None
        self._prompt_fields: dict[int, Json] = defaultdict(dict)  # which the first sample brings

    def choices(self, prompt: int, piece: Completion) -> list[Json]:
        """What that piece adds. Unstreamed, it is one whole choice."""
        if not piece.index or prompt not in self._prompts:
            self._prompts[prompt] = piece.num_input_tokens, piece.num_cached_tokens
        self._num_output += 0 if self.asked.only_echo else len(piece.token_ids)
        self._num_thinking += piece.num_thinking_tokens
        self._fingerprint = piece.adapter_digest[:16] or None
        index = prompt * count_samples(self.asked.options) + piece.index
        if piece.adapter_version:
            self._head["adapter_version"] = piece.adapter_version
        choices = self._lay_out(prompt, index, piece)
        if self.asked.shows_token_ids and choices:
            choices[-1]["token_ids"] = [] if self.asked.only_echo else piece.token_ids
        if self.asked.shows_token_ids or self.asked.shows_prompt_scores:
            self._add_prompt_fields(prompt, piece, choices)
        return [{"index": index, **choice} for choice in choices]

    def _add_prompt_fields(self, prompt: int, piece: Completion, choices: list[Json]) -> None:
        """As in vLLM, a completion has them in each choice, and a chat beside its choices."""
        fields = self._prompt_fields[prompt]
        if piece.prompt_token_ids:
            fields["prompt_token_ids"] = piece.prompt_token_ids
        if piece.prompt_logprobs and self.asked.shows_prompt_scores and not piece.index:
            fields["prompt_logprobs"] = [x and _bounded(x) for x in piece.prompt_logprobs]
        if isinstance(self, TextReply):
            choices[0] |= fields
            if self.asked.stream:
                fields.clear()

    def body(self, choices: list[Json], *, with_usage: bool) -> Json:
        body = self._head | {"system_fingerprint": self._fingerprint, "choices": choices}
        if isinstance(self, ChatReply):
            body |= self._prompt_fields.pop(0, {})
        if not with_usage:
            return body | ({"usage": None} if self.asked.wants_usage else {})
        tokens, cached = map(sum, zip(*self._prompts.values(), strict=True))
        usage = {
            "prompt_tokens": tokens,
            "completion_tokens": self._num_output,
            "total_tokens": tokens + self._num_output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if self.asked.options.get("separate_thinking"):
            usage["completion_tokens_details"] = {"reasoning_tokens": self._num_thinking}
        return body | {"usage": usage}

    def _spell(self, score: _Score) -> str:
        return f"token_id:{score.token_id}" if self.asked.spells_ids else score.token

    @abstractmethod
    def _lay_out(self, prompt: int, index: int, piece: Completion) -> list[Json]: ...


class TextReply(Reply):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, asked: CompletionRequest, model: str, echoes: list[Echo]) -> None:
        super().__init__(asked, model)
        self._echoes = echoes
        self._prompt_scores: dict[int, list[Any]] = {}  # only the first sample brings them
        self._offsets: dict[int, Offsets[Alternatives | None]] = {}

    def _lay_out(self, prompt: int, index: int, piece: Completion) -> list[Json]:
        text, entries, reason = piece.text, list[Any](piece.logprobs or []), piece.finish_reason
        if self.asked.only_echo:
            text, entries, reason = "", [], "length"
        if piece.prompt_logprobs and self._echoes:
            self._prompt_scores[prompt] = piece.prompt_logprobs
        echo, placed = self._echoes[prompt] if self._echoes else Echo("", "", 0), []
        if is_first := index not in self._offsets:
            self._offsets[index] = Offsets(len(echo.text))
        choice: Json = {
            "text": echo.text * is_first + text,
            "logprobs": None,
            "finish_reason": reason,
        }
        if piece.logprobs is None:
            return [choice]

        def with_bytes(entries: list[Any]) -> list[tuple[Alternatives | None, bytes]]:
            return [(x, _own(x).data if x else echo.first_token.encode()) for x in entries]

        if is_first:
            scored = with_bytes(self._prompt_scores.get(prompt, []))
            placed += Offsets[Alternatives | None]().place(echo.text, scored, last=True)
        placed += self._offsets[index].place(text, with_bytes(entries), last=reason is not None)
        first_token = f"token_id:{echo.first_id}" if self.asked.spells_ids else echo.first_token
        choice["logprobs"] = {
            "tokens": [self._spell(_own(x)) if x else first_token for x, _ in placed],
            "token_logprobs": [x and _own(x).logprob for x, _ in placed],
            "top_logprobs": [x and self._by_text(x) for x, _ in placed],
            "text_offset": [offset for _, offset in placed],
        }
        return [choice]

    def _by_text(self, entry: Alternatives) -> dict[str, float]:
        """Of two tokens with one text, the likelier is kept."""
        scores: dict[str, float] = {}
        for score in _ranked(entry):
            scores.setdefault(self._spell(score), score.logprob)
        return scores


class ChatReply(Reply):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, asked: CompletionRequest, model: str) -> None:
        super().__init__(asked, model)
        self._readers = defaultdict[int, AnswerReader](lambda: AnswerReader(asked.tools))
        self._num_calls = Counter[int]()

    def _lay_out(self, prompt: int, index: int, piece: Completion) -> list[Json]:
        is_first, reader = index not in self._readers, self._readers[index]
        events, reason = reader.read(piece), piece.finish_reason
        content = "".join(event.text for event in events if event.kind == "text")
        calls, thought = self._calls(index, events), piece.thinking * self.asked.shows_thinking
        # Clients know it by either name.
        thinking = dict.fromkeys(("reasoning_content", "reasoning"), thought) if thought else {}
        if reason == "stop" and reader.has_whole_calls:
            reason = "tool_calls"
        choice: Json = {"logprobs": self._scores(piece), "finish_reason": reason}
        if not self.asked.stream:
            message: Json = {"role": "assistant", "content": content or (None if calls else "")}
            message |= {
                "refusal": None,
                **thinking,
                **({"tool_calls": _merged(calls)} if calls else {}),
            }
            return [choice | {"message": message}]
        delta = thinking | {
            key: value for key, value in (("content", content), ("tool_calls", calls)) if value
        }
        opening = {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        has_news = bool(delta or reason or choice["logprobs"] or self.asked.shows_token_ids)
        return [opening] * is_first + [choice | {"delta": delta}] * has_news

    def _calls(self, index: int, events: list[Event]) -> list[Json]:
        deltas: list[Json] = []
        for kind, text, call_id in events:
            self._num_calls[index] += kind == "call"
            place: Json = {"index": self._num_calls[index] - 1}
            if kind == "call":
                function = {"name": text, "arguments": ""}
                deltas.append(place | {"id": call_id, "type": "function", "function": function})
            elif kind == "arguments":
                deltas.append(place | {"function": {"arguments": text}})
        return deltas

    def _scores(self, piece: Completion) -> Json | None:
        if piece.logprobs is None:
            return None
        content = chat_scores(piece.logprobs, self.asked.options["logprobs"], self._spell)
        return {"content": content, "refusal": None}


def chat_scores(
    entries: list[Alternatives], count: int, spell: Callable[[_Score], str] = lambda x: x.token
) -> list[Json]:
    def entry(score: _Score) -> Json:
        return {"token": spell(score), "logprob": score.logprob, "bytes": list(score.data)}

    return [
        entry(_own(each)) | {"top_logprobs": [entry(x) for x in _ranked(each)[:count]]}
        for each in entries
    ]


def _read_score(token_id: int, score: Json) -> _Score:
    token = score["decoded_token"]
    data = bytes(score.get("bytes") or token.encode())
    return _Score(token, max(score["logprob"], _LEAST), data, token_id)


def _own(entry: Alternatives) -> _Score:
    """The engine lists a token's own score first."""
    return _read_score(*next(iter(entry.items())))


def _ranked(entry: Alternatives) -> list[_Score]:
    return [_read_score(*x) for x in sorted(entry.items(), key=lambda item: item[1]["rank"])]


def _bounded(entry: Alternatives) -> Json:
    return {str(token): x | {"logprob": max(x["logprob"], _LEAST)} for token, x in entry.items()}


def _merged(deltas: list[Json]) -> list[Json]:
    calls: list[Json] = []
    for delta in deltas:
        if delta.pop("index") == len(calls):
            calls.append(delta)
        else:
            calls[-1]["function"]["arguments"] += delta["function"]["arguments"]
    return calls
