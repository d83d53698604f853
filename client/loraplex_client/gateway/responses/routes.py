"""/v1/responses."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response

from loraplex_client.gateway import offload
from loraplex_client.gateway.body import FieldError
from loraplex_client.gateway.exchange import Exchange
from loraplex_client.gateway.handlers import Gateway
from loraplex_client.gateway.responses.reply import ResponseWriter
from loraplex_client.gateway.responses.request import ResponseRequest, add_items, read_request
from loraplex_client.gateway.responses.store import MAX_BYTES, ResponseStore, Stored
from loraplex_client.gateway.wire import (
    Answer,
    NamedEvents,
    describe,
    json_response,
    read_body,
    read_query,
)

_TOKEN_BYTES = 8


class ResponseRoutes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._store = gateway, ResponseStore()

    async def create(self, request: Request) -> Response:
        call = self._gateway.admit(request)
        body, _ = await read_body(request, lambda body: body)
        previous = body.take("previous_response_id", str)
        earlier = self._store.get(call.caller.name, previous).messages if previous else b"[]"
        body.num_bytes += len(earlier)
        asked = await offload.run(
            body.num_bytes, lambda: read_request(body, json.loads(earlier), previous)
        )
        if asked.is_stored and body.num_bytes > MAX_BYTES:
            raise FieldError("store", f"takes a conversation of up to {MAX_BYTES} bytes")
        bodies = self._answer(Exchange(self._gateway.upstream, call, asked.chat), asked)
        return Answer(bodies, stream=asked.chat.stream, dialect=NamedEvents())

    async def retrieve(self, request: Request, name: str) -> Response:
        owner = self._gateway.identify(request).name
        read_query(request)
        return json_response(self._store.get(owner, name).response)

    async def delete(self, request: Request, name: str) -> Response:
        owner = self._gateway.identify(request).name
        self._store.get(owner, name)
        self._store.delete(owner, name)
        return json_response({"id": name, "object": "response", "deleted": True})

    async def _answer(
        self, exchange: Exchange, asked: ResponseRequest
    ) -> AsyncGenerator[Any, None]:
        writer, stream = ResponseWriter(exchange, asked.echoed), asked.chat.stream
        try:
            async with aclosing(exchange.events()) as pieces:
                async for events in pieces:
                    for event in writer.add(events):
                        if stream:
                            yield event
        except Exception as error:
            if not (stream and writer.has_begun):
                raise
            for event in writer.fail(describe(error)[1]["error"]):
                yield event
            return

        def dump() -> Stored:
            messages = (
                add_items(asked.messages, writer.response["output"]) if asked.is_stored else []
            )
            return Stored(offload.dump_large(writer.response), offload.dump_large(messages))

        # Stored before the last event, on which a caller may go on.
        last_events = list(writer.end())
        stored = await offload.run(
            asked.chat.num_bytes + _TOKEN_BYTES * exchange.num_output_tokens, dump
        )
        if asked.is_stored:
            self._store.put(exchange.call.caller.name, writer.response["id"], stored)
        for body in last_events if stream else [stored.response]:
            yield body
