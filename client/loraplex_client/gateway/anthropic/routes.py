"""/v1/messages."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import Request, Response

from loraplex_client.gateway.anthropic.reply import AnthropicDialect, MessageWriter
from loraplex_client.gateway.anthropic.request import read_request
from loraplex_client.gateway.exchange import Exchange
from loraplex_client.gateway.handlers import Gateway
from loraplex_client.gateway.wire import Answer, read_body

ANTHROPIC = AnthropicDialect()
_FOR_TEMPLATE = ("tools", "chat_template_kwargs", "continue_final_message")


class MessageRoutes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._upstream = gateway, gateway.upstream

    async def create(self, request: Request) -> Response:
        call = self._gateway.admit(request)
        asked, _ = await read_body(request, read_request)
        bodies = _answer(Exchange(self._upstream, call, asked))
        return Answer(bodies, stream=asked.stream, dialect=ANTHROPIC)

    async def count_tokens(self, request: Request) -> Response:
        call = self._gateway.admit(request)
        asked, size = await read_body(request, partial(read_request, only_counts=True))

        async def bodies() -> AsyncGenerator[Any, None]:
            target = await self._upstream.aim(asked.model, call, asked.user)
            chat = {name: asked.options.get(name) for name in _FOR_TEMPLATE}
            found = await self._upstream.convert(
                target, "tokenize", size, messages=asked.prompts[0], **chat
            )
            yield {"input_tokens": found["count"]}

        return Answer(bodies(), stream=False, dialect=ANTHROPIC)


async def _answer(exchange: Exchange) -> AsyncGenerator[Any, None]:
    writer, stream = MessageWriter(exchange), exchange.asked.stream
    async with aclosing(exchange.events()) as pieces:
        async for events in pieces:
            for event in writer.add(events):
                if stream:
                    yield event
    last_events = list(writer.end())
    for body in last_events if stream else [writer.message]:
        yield body
