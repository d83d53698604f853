"""The gateway's routes."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException as RouteError
from starlette.requests import ClientDisconnect

from loraplex_client import inputs
from loraplex_client.errors import InvalidArgumentError, LoraplexError, UnavailableError
from loraplex_client.gateway import completions, fields, metrics, offload, readings, uploads
from loraplex_client.gateway.access import Caller, Keys
from loraplex_client.gateway.options import GatewayOptions, bracketed
from loraplex_client.gateway.upstream import Destination, Upstream
from loraplex_client.gateway.wire import Answer, bounded, error_response, json_response, read_body

# About how much JSON a model's card is.
_CARD_BYTES = 128


class Gateway:
    def __init__(self, options: GatewayOptions) -> None:
        self._options = options
        self._keys, self._upstream = Keys(options), Upstream(options.url)
        host = urlsplit(f"//{inputs.split_url(options.url)[1]}").hostname or ""
        url = options.metrics_url or f"http://{bracketed(host)}:8002"
        self._metrics_url = url.rstrip("/").removesuffix("/metrics") + "/metrics"
        self._http = httpx.AsyncClient(trust_env=not inputs.is_loopback(url))
        self._started = int(time.time())

    @asynccontextmanager
    async def lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        for folder in set(self._options.adapter_folders.values()):
            await asyncio.to_thread(uploads.clean_up, Path(folder))
        async with self._http:
            yield
        await self._upstream.close()

    async def health(self) -> Response:
        await self._upstream.require_ready(fresh=True)
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        try:
            text = (await self._http.get(self._metrics_url)).raise_for_status().text
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UnavailableError(f"no metrics from Triton: {error}. See --metrics-url") from None
        caller = self._keys.identify(request.headers.get("authorization", ""))
        with_names = caller is not None and caller.patterns is None
        page = await offload.run(len(text), lambda: metrics.relay(text, with_names=with_names))
        return Response(page, media_type="text/plain; version=0.0.4")

    async def models(self, request: Request) -> Response:
        caller = self._identify(request)
        models = await self._upstream.models(fresh=True)
        listings = {model: await self._upstream.adapters(model, caller) for model in models}

        def write() -> bytes:
            cards = []
            for model, facts in models.items():
                names = (entry["name"] for entry in listings[model] if "error" not in entry)
                public = (self._upstream.public_name(model, name) for name in names)
                cards.append(self._card(model, facts, None))
                cards += [self._card(name, facts, model) for name in public if name != model]
            return offload.dump_large({"object": "list", "data": cards})

        size = _CARD_BYTES * sum(map(len, listings.values()))
        return json_response(await offload.run(size, write))

    async def model(self, request: Request, name: str) -> Response:
        target = await self._upstream.find(name, self._identify(request))
        await self._upstream.ask(target._replace(adapter=target.adapter or ""), "adapters")
        facts = await self._upstream.facts(target.model)
        return json_response(self._card(name, facts, target.model if target.adapter else None))

    async def complete(self, request: Request) -> Response:
        caller = self._identify(request)
        asked, _ = await read_body(request, fields.read_completion)
        return Answer(
            completions.answer(self._upstream, caller, asked, chat=False), stream=asked.stream
        )

    async def chat(self, request: Request) -> Response:
        caller = self._identify(request)
        asked, _ = await read_body(request, fields.read_chat)
        return Answer(
            completions.answer(self._upstream, caller, asked, chat=True), stream=asked.stream
        )

    async def classify(self, request: Request) -> Response:
        return await self._read(request, readings.read_classify)

    async def embed(self, request: Request) -> Response:
        return await self._read(request, readings.read_embeddings)

    async def rerank(self, request: Request) -> Response:
        return await self._read(request, readings.read_rerank)

    async def tokenize(self, request: Request) -> Response:
        caller = self._identify(request)
        (name, arguments), size = await read_body(request, fields.read_tokenize)

        async def bodies() -> AsyncGenerator[bytes, None]:
            target = await self._upstream.find(name, caller)
            found = await self._upstream.convert(target, "tokenize", size, **arguments)
            context = (await self._upstream.facts(target.model))["context_length"]
            body = {"tokens": found["token_ids"], "count": found["count"], "max_model_len": context}
            yield await offload.run(size, offload.dump_large, body)

        return Answer(bodies(), stream=False)

    async def detokenize(self, request: Request) -> Response:
        caller = self._identify(request)
        (name, arguments), size = await read_body(request, fields.read_detokenize)

        async def bodies() -> AsyncGenerator[bytes, None]:
            target = await self._upstream.find(name, caller)
            found = await self._upstream.convert(target, "detokenize", size, **arguments)
            yield await offload.run(size, offload.dump, {"prompt": found["text"]})

        return Answer(bodies(), stream=False)

    async def push(self, request: Request, name: str) -> Response:
        target, root = await self._place(request, name)
        archive = bounded(request, self._options.max_upload)
        verdict = await uploads.push(
            root,
            target.adapter or "",
            archive,
            lambda upload: self._upstream.ask(target, "check", upload=upload),
        )
        return json_response(verdict | {"name": name})

    async def remove(self, request: Request, name: str) -> Response:
        target, root = await self._place(request, name)
        await uploads.remove(root, target.adapter or "")
        return json_response({"name": name, "deleted": True})

    async def _read(self, request: Request, read: Any) -> Response:
        caller = self._identify(request)
        asked: readings.ReadingRequest = (await read_body(request, read))[0]
        return Answer(readings.answer(self._upstream, caller, asked), stream=False)

    def _identify(self, request: Request) -> Caller:
        if caller := self._keys.identify(request.headers.get("authorization", "")):
            return caller
        raise HTTPException(401, "send a valid API key, as Authorization: Bearer KEY")

    async def _place(self, request: Request, name: str) -> tuple[Destination, Path]:
        if not (caller := self._identify(request)).is_admin:
            raise HTTPException(403, "this route needs the admin key")
        await self._upstream.models()
        target = self._upstream.split(name, caller)
        if target is None or not target.adapter:
            raise InvalidArgumentError(
                f"{name!r} is no name for an adapter. With several models, give MODEL/NAME"
            )
        if target.model not in self._options.adapter_folders:
            raise InvalidArgumentError(f"the model {target.model} has no folder: set --adapters")
        return target, Path(self._options.adapter_folders[target.model])

    def _card(self, name: str, facts: dict[str, Any], parent: str | None) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "loraplex",
            "parent": parent,
            "max_model_len": facts["context_length"],
        }


def make_app(options: GatewayOptions) -> FastAPI:
    gateway = Gateway(options)
    app = FastAPI(lifespan=gateway.lifespan, openapi_url=None)
    app.get("/health")(gateway.health)
    app.get("/metrics")(gateway.metrics)
    app.get("/v1/models")(gateway.models)
    app.get("/v1/models/{name:path}")(gateway.model)
    app.post("/v1/completions")(gateway.complete)
    app.post("/v1/chat/completions")(gateway.chat)
    app.post("/v1/embeddings")(gateway.embed)
    app.post("/v1/rerank")(gateway.rerank)
    app.post("/classify")(gateway.classify)
    app.post("/tokenize")(gateway.tokenize)
    app.post("/detokenize")(gateway.detokenize)
    if options.admin_key:
        app.put("/admin/adapters/{name:path}")(gateway.push)
        app.delete("/admin/adapters/{name:path}")(gateway.remove)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, RouteError) and error.status_code in (404, 405):
            error.detail = _no_route(app, request)
        return Response(None, 499) if isinstance(error, ClientDisconnect) else error_response(error)

    for kind in (LoraplexError, RouteError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    if origins := [x.strip().rstrip("/") for x in options.allowed_origins.split(",") if x.strip()]:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["retry-after"],
        )
    return app


def _no_route(app: FastAPI, request: Request) -> str:
    path = request.url.path
    routes = [route for route in app.routes if isinstance(route, APIRoute)]
    if path.startswith("/admin/") and not any(x.path.startswith("/admin/") for x in routes):
        return "this gateway takes no uploads: start `loraplex serve` with --admin-key"
    listed = (f"{min(x.methods or ())} {x.path.replace('{name:path}', 'NAME')}" for x in routes)
    return f"there is no route {request.method} {path[:200]}. The routes are {', '.join(listed)}"
