"""The gateway's routes."""

from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException as RouteError
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from loraplex_client.errors import LoraplexError
from loraplex_client.gateway import page
from loraplex_client.gateway.anthropic.routes import ANTHROPIC, MessageRoutes
from loraplex_client.gateway.calls import Calls
from loraplex_client.gateway.catalog import Catalog
from loraplex_client.gateway.handlers import Gateway
from loraplex_client.gateway.openapi import describe_routes
from loraplex_client.gateway.options import GatewayOptions
from loraplex_client.gateway.responses.routes import ResponseRoutes
from loraplex_client.gateway.upstream import Transport
from loraplex_client.gateway.wire import OPENAI, error_response, json_response

# Adds routes. `serve` adds those that change adapters, since it shares the engines' storage.
Extension = Callable[[FastAPI, Gateway], None]
_LIMIT_HEADERS = [
    f"x-ratelimit-{kind}-{unit}"
    for kind in ("limit", "remaining", "reset")
    for unit in ("requests", "tokens")
]


def make_app(
    options: GatewayOptions, extend: Extension | None = None, transport: Transport | None = None
) -> ASGIApp:
    gateway = Gateway(options, transport)
    app = FastAPI(lifespan=gateway.lifespan, openapi_url=None)
    responses, messages = ResponseRoutes(gateway), MessageRoutes(gateway)

    async def openapi() -> Response:
        return json_response(describe_routes(_routes(app)))

    app.get("/")(page.index)
    app.get("/page/{name}")(page.file)
    app.get("/openapi.json")(openapi)
    app.get("/health")(gateway.health)
    app.get("/metrics")(gateway.metrics)
    app.get("/v1/models")(gateway.models)
    app.get("/v1/models/{name:path}")(gateway.model)
    app.get("/v1/adapters")(Catalog(gateway).adapters)
    app.post("/v1/completions")(gateway.complete)
    app.post("/v1/chat/completions")(gateway.chat)
    app.post("/v1/responses")(responses.create)
    app.get("/v1/responses/{name}")(responses.retrieve)
    app.delete("/v1/responses/{name}")(responses.delete)
    app.post("/v1/messages")(messages.create)
    app.post("/v1/messages/count_tokens")(messages.count_tokens)
    app.post("/v1/embeddings")(gateway.embed)
    app.post("/v1/rerank")(gateway.rerank)
    app.post("/classify")(gateway.classify)
    app.post("/tokenize")(gateway.tokenize)
    app.post("/detokenize")(gateway.detokenize)
    app.get("/admin/usage")(gateway.usage)
    if extend:
        extend(app, gateway)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, RouteError) and error.status_code in (404, 405):
            error.detail = _no_route(app, request)
        if isinstance(error, ClientDisconnect):
            return Response(None, 499)
        return error_response(
            error, ANTHROPIC if request.url.path.startswith("/v1/messages") else OPENAI
        )

    for kind in (LoraplexError, RouteError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    if origins := [x.strip().rstrip("/") for x in options.allowed_origins.split(",") if x.strip()]:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["retry-after", "x-request-id", *_LIMIT_HEADERS],
        )
    return Calls(app, gateway.journal)


def _routes(app: FastAPI) -> list[APIRoute]:
    return [route for route in app.routes if isinstance(route, APIRoute)]


def _no_route(app: FastAPI, request: Request) -> str:
    path, routes = request.url.path, _routes(app)
    paths = " ".join(route.path for route in routes)
    listed = (f"{min(x.methods or ())} {x.path_format.replace('{name}', 'NAME')}" for x in routes)
    cause = f"there is no route {request.method} {path[:200]}"
    if path.startswith(("/admin/adapters", "/admin/aliases")) and "/admin/aliases" not in paths:
        cause = "this gateway takes no uploads: start `loraplex serve` with --admin-key"
    elif path.endswith("load_lora_adapter") and "load_lora_adapter" not in paths:
        cause = "this gateway loads no adapter by its path: start `loraplex serve` with --load-from"
    return f"{cause}. The routes are {', '.join(listed)}"
