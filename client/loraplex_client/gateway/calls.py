"""One HTTP call, from its id to its line in the journal."""

import datetime
import re
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loraplex_client.gateway.journal import Journal
from loraplex_client.gateway.limits import Allowance
from loraplex_client.gateway.tenants import Caller
from loraplex_client.results import Tensors

_GIVEN_ID = re.compile(rb"[\w.:=-]{1,128}")
_UNLOGGED = ("/health", "/metrics")  # which probes call all day


class Call:
    """Everything that reaches an engine goes through `metered`, whatever its protocol."""

    def __init__(self, request_id: str) -> None:
        self.id = request_id
        self.caller = Caller()
        self.allowance: Allowance | None = None
        self.is_open = False  # in its allowance
        self.status = 499  # as long as the caller has got nothing
        self.is_whole = False
        self.facts: dict[str, Any] = {}  # for the log. They hold no prompt, answer or key
        self.counts: dict[str, int] = {}

    @classmethod
    def of(cls, request: Request) -> "Call":
        return request.scope["loraplex.call"]

    async def metered(
        self, responses: AsyncGenerator[Tensors, None], *, counts_output: bool = True
    ) -> AsyncGenerator[Tensors, None]:
        """For one prompt's responses."""
        counts, cached = self.counts, None
        async with aclosing(responses):
            async for tensors in responses:
                prompt = tensors["num_input_tokens"][0] if cached is None else 0
                if cached is None:
                    self._note_start(tensors)
                if cached is None or not tensors["index"][0]:  # the first sample's count stands
                    before, cached = cached or 0, tensors["num_cached_tokens"][0]
                    counts["cached_tokens"] += cached - before
                output = len(tensors.get("token_ids", ())) if counts_output else 0
                counts["prompt_tokens"] += prompt
                counts["completion_tokens"] += output
                if self.allowance:
                    self.allowance.spend(prompt + output)
                yield tensors

    def headers(self) -> dict[str, str]:
        ids = dict.fromkeys(("x-request-id", "request-id"), self.id)  # OpenAI's, and Anthropic's
        return ids | (self.allowance.headers() if self.allowance else {})

    def _note_start(self, tensors: Tensors) -> None:
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
            self.counts.setdefault(name, 0)
        for name in ("adapter_version", "adapter_digest"):
            if value := tensors.get(name, [""])[0]:
                self.facts[name] = value


class Calls:
    """Wraps the whole app, so that even a failure's response has its id and its line."""

    def __init__(self, app: ASGIApp, journal: Journal) -> None:
        self._app, self._journal = app, journal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = dict(scope["headers"]).get(b"x-request-id", b"")
        own_id = given.decode() if _GIVEN_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        call, start, is_recorded = Call(own_id), time.time(), False

        def record() -> None:
            nonlocal is_recorded
            if not is_recorded:
                is_recorded = True
                if call.allowance and call.is_open:
                    call.allowance.leave()
                if scope["path"] not in _UNLOGGED:
                    self._journal.record(_entry(call, scope, start))

        async def relay(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                more = [(name.encode(), value.encode()) for name, value in call.headers().items()]
                message["headers"] = [*message.get("headers", ()), *more]
            elif not message.get("more_body"):
                # First, so that a caller who has its answer also has its place and its bill.
                call.is_whole = True
                record()
            await send(message)

        scope["loraplex.call"] = call
        try:
            await self._app(scope, receive, relay)
        finally:
            record()


def _entry(call: Call, scope: Scope, start: float) -> dict[str, Any]:
    """A path that matches no route is the caller's own text, and is left out."""
    began = datetime.datetime.fromtimestamp(start, datetime.UTC)
    route = getattr(scope.get("route"), "path_format", None)
    return {
        "time": began.isoformat(timespec="milliseconds"),
        "request_id": call.id,
        "tenant": call.caller.name,
        "route": route and f"{scope['method']} {route}",
        "status": call.status,
        "cancelled": not call.is_whole,
        "seconds": round(time.time() - start, 3),
        **call.facts,
        **(call.counts if call.status == 200 else {}),
    }


def version_field(call: Call) -> dict[str, str]:
    """For a response's body, if the adapter that answered has versions."""
    version = call.facts.get("adapter_version")
    return {"adapter_version": version} if version else {}
