"""What each of the gateway's routes does."""

import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx
from fastapi import FastAPI, HTTPException, Request, Response

from loraplex_client import inputs, usage
from loraplex_client.errors import UnavailableError
from loraplex_client.gateway import completions, fields, metrics, offload, readings
from loraplex_client.gateway.access import Keys
from loraplex_client.gateway.calls import Call
from loraplex_client.gateway.journal import Journal
from loraplex_client.gateway.limits import Allowance
from loraplex_client.gateway.options import GatewayOptions, bracketed
from loraplex_client.gateway.tenants import Caller
from loraplex_client.gateway.upstream import Transport, Upstream
from loraplex_client.gateway.wire import (
    Answer,
    json_response,
    read_body,
    read_query,
)

# About how much JSON a model's card is.
_CARD_BYTES = 128


class Gateway:
    def __init__(self, options: GatewayOptions, transport: Transport | None = None) -> None:
        self.options, self.journal = options, Journal(options)
        self._allowances = defaultdict[str, Allowance](Allowance)
        self._keys, self.upstream = Keys(options), Upstream(options.url, transport)
        host = urlsplit(f"//{inputs.split_url(options.url)[1]}").hostname or ""
        url = options.metrics_url or f"http://{bracketed(host)}:8002"
        self._metrics_url = url.rstrip("/").removesuffix("/metrics") + "/metrics"
        self._http = httpx.AsyncClient(trust_env=not inputs.is_loopback(url))
        self._started = int(time.time())

    @asynccontextmanager
    async def lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        async with self._http:
            yield
        await self.upstream.close()
        self.journal.close()

    async def health(self) -> Response:
        await self.upstream.require_ready(fresh=True)
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        try:
            text = (await self._http.get(self._metrics_url)).raise_for_status().text
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UnavailableError(f"no metrics from Triton: {error}. See --metrics-url") from None
        caller = self._keys.identify(request.headers)
        with_names = caller is not None and caller.patterns is None
        page = await offload.run(len(text), lambda: metrics.relay(text, with_names=with_names))
        return Response(page, media_type="text/plain; version=0.0.4")

    async def models(self, request: Request) -> Response:
        caller = self.identify(request)
        models = await self.upstream.models(fresh=True)
        listings = {model: await self.upstream.adapters(model, caller) for model in models}

        def write() -> bytes:
            cards = []
            for model, facts in models.items():
                names = (entry["name"] for entry in listings[model] if "error" not in entry)
                public = (self.upstream.public_name(model, name) for name in names)
                cards += [self._card(model, facts, None)] * caller.may_use_base
                cards += [self._card(name, facts, model) for name in public if name != model]
            return offload.dump_large({"object": "list", "data": cards})

        size = _CARD_BYTES * sum(map(len, listings.values()))
        return json_response(await offload.run(size, write))

    async def model(self, request: Request, name: str) -> Response:
        self.identify(request)
        target = await self.upstream.aim(name, Call.of(request))
        await self.upstream.ask(target._replace(adapter=target.adapter or ""), "adapters")
        facts = await self.upstream.facts(target.model)
        return json_response(self._card(name, facts, target.model if target.adapter else None))

    async def complete(self, request: Request) -> Response:
        call = self.admit(request)
        asked, _ = await read_body(request, fields.read_completion)
        return Answer(
            completions.answer(self.upstream, call, asked, chat=False), stream=asked.stream
        )

    async def chat(self, request: Request) -> Response:
        call = self.admit(request)
        asked, _ = await read_body(
            request, partial(fields.read_chat, separates_thinking=self.options.reasoning)
        )
        return Answer(
            completions.answer(self.upstream, call, asked, chat=True), stream=asked.stream
        )

    async def classify(self, request: Request) -> Response:
        return await self._read(request, readings.read_classify)

    async def embed(self, request: Request) -> Response:
        return await self._read(request, readings.read_embeddings)

    async def rerank(self, request: Request) -> Response:
        return await self._read(request, readings.read_rerank)

    async def tokenize(self, request: Request) -> Response:
        call = self.admit(request)
        (name, arguments), size = await read_body(request, fields.read_tokenize)

        async def bodies() -> AsyncGenerator[bytes, None]:
            target = await self.upstream.aim(name, call)
            found = await self.upstream.convert(target, "tokenize", size, **arguments)
            context = (await self.upstream.facts(target.model))["context_length"]
            body = {"tokens": found["token_ids"], "count": found["count"], "max_model_len": context}
            yield await offload.run(size, offload.dump_large, body)

        return Answer(bodies(), stream=False)

    async def detokenize(self, request: Request) -> Response:
        call = self.admit(request)
        (name, arguments), size = await read_body(request, fields.read_detokenize)

        async def bodies() -> AsyncGenerator[bytes, None]:
            target = await self.upstream.aim(name, call)
            found = await self.upstream.convert(target, "detokenize", size, **arguments)
            yield await offload.run(size, offload.dump, {"prompt": found["text"]})

        return Answer(bodies(), stream=False)

    async def usage(self, request: Request) -> Response:
        caller, filters = self.identify(request), read_query(request, *usage.FILTERS)
        if caller.is_tenant:
            if filters.setdefault("tenant", caller.name) != caller.name:
                raise HTTPException(403, "a tenant's key reads only that tenant's usage")
        else:
            self.require_admin(request)
        rows = await self.journal.usage(filters)
        body = {"object": "list", "data": rows}
        return json_response(await offload.run(_CARD_BYTES * len(rows), offload.dump_large, body))

    async def _read(self, request: Request, read: Any) -> Response:
        call = self.admit(request)
        asked: readings.ReadingRequest = (await read_body(request, read))[0]
        return Answer(readings.answer(self.upstream, call, asked), stream=False)

    def identify(self, request: Request) -> Caller:
        """Call it first in each route, or `admit`: nothing else checks the key."""
        if (caller := self._keys.identify(request.headers)) is None:
            raise HTTPException(401, "send a valid API key, as Authorization: Bearer KEY")
        Call.of(request).caller = caller
        return caller

    def admit(self, request: Request) -> Call:
        """For work on an engine, which counts against a tenant's limits."""
        caller, call = self.identify(request), Call.of(request)
        if caller.is_tenant:
            call.allowance = self._allowances[caller.name]
            call.allowance.enter(caller.limits)
            call.is_open = True
        return call

    def require_admin(self, request: Request) -> Caller:
        """A gateway with no key at all lets anyone in."""
        if not (caller := self.identify(request)).is_admin and not self._keys.are_unset:
            raise HTTPException(403, "this route needs the admin key")
        return caller

    def _card(self, name: str, facts: dict[str, Any], parent: str | None) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "loraplex",
            "parent": parent,
            "max_model_len": facts["context_length"],
        }
