"""What the Responses and Messages protocols share: each becomes a chat, and reads its events."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from loraplex_client.gateway import fields, offload
from loraplex_client.gateway.answers.events import Event
from loraplex_client.gateway.answers.reader import AnswerReader
from loraplex_client.gateway.body import Body
from loraplex_client.gateway.calls import Call
from loraplex_client.gateway.completions import TEXT_WEIGHT, responses_to
from loraplex_client.gateway.fields import CompletionRequest
from loraplex_client.gateway.upstream import Upstream
from loraplex_client.results import Completion, StreamReader, read_completions

Json = dict[str, Any]


def as_chat(body: Body, chat: Json, variables: Json) -> CompletionRequest:
    """Adds the fields that every route spells alike. `variables` are for the template."""
    shared = {name: body.take(name) for name in (*fields.SAMPLING, "model", "stream")}
    variables = variables | (body.take("chat_template_kwargs", dict) or {})
    own = {name: value for name, value in chat.items() if value is not None}
    whole = shared | own | {"chat_template_kwargs": variables, "separate_reasoning": True}
    return fields.read_chat(Body(whole, "", body.num_bytes))


class Exchange:
    """One chat's answer. The attributes are up to date after each list of events."""

    last: Completion  # piece

    def __init__(self, upstream: Upstream, call: Call, asked: CompletionRequest) -> None:
        self._upstream, self.call, self.asked = upstream, call, asked
        self._reader = AnswerReader(asked.tools)
        self.model = asked.model or ""
        self.num_output_tokens = self.num_thinking_tokens = 0

    @property
    def ends_in_calls(self) -> bool:
        return self.last.finish_reason == "stop" and self._reader.has_whole_calls

    async def events(self) -> AsyncGenerator[list[Event], None]:
        arrival, asked, ends = time.monotonic(), self.asked, StreamReader(1)
        target = await self._upstream.aim(asked.model, self.call, asked.user)
        self.model = self.model or target.model
        responses = responses_to(self._upstream, self.call, target, asked, arrival, 0)
        async with aclosing(responses):
            async for _, tensors in responses:
                size = sum(map(len, tensors.get("logprobs", ())))
                (piece,) = await offload.run(size, read_completions, tensors)
                self.last = ends.note(piece)
                self.num_output_tokens += len(piece.token_ids)
                self.num_thinking_tokens += piece.num_thinking_tokens
                yield await offload.run(TEXT_WEIGHT * len(piece.text), self._reader.read, piece)
        ends.end()
