"""HTTP's side of a call: bounded bodies, OpenAI's errors, and answers that end with the caller."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import HTTPException, Request, Response
from starlette.exceptions import HTTPException as RouteError
from starlette.types import Receive, Scope, Send

from loraplex_client.errors import (
    InvalidArgumentError,
    LoraplexError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)
from loraplex_client.gateway import offload
from loraplex_client.gateway.body import Body, FieldError

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BODY_BYTES, MAX_DEPTH = 64 * 2**20, 64
# A reader that takes nothing for this long is dropped, or its answer would be kept for ever.
STALL_SECONDS = 60
_SEND_BYTES = 2**20
# Some of the engine's messages start with the name of a tensor, which no caller here has sent.
_PROMPT_TENSOR = re.compile(r"^(text_input|input_ids)\b")
# In order: the error, its status, and OpenAI's type and code.
_ERRORS: list[tuple[type[Exception], int, str, str | None]] = [
    (OverloadedError, 429, "rate_limit_error", "rate_limit_exceeded"),
    (UnavailableError, 503, "server_error", "unavailable"),
    (NotFoundError, 404, "invalid_request_error", "model_not_found"),
    (InvalidArgumentError, 400, "invalid_request_error", None),
    (Exception, 500, "server_error", None),
]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def bounded(request: Request, limit: int) -> AsyncIterator[bytes]:
    too_large = HTTPException(413, f"the body is over the limit of {limit} bytes")
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large
    size = 0
    async for data in request.stream():
        if (size := size + len(data)) > limit:
            raise too_large
        yield data


async def read_body(
    request: Request, read: Callable[[Body], T], *, may_be_empty: bool = False
) -> tuple[T, int]:
    """What `read` makes of the request's JSON, and the size of that JSON."""
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise HTTPException(415, f"send the body uncompressed, not as {encoding[:40]}")
    parts = [part async for part in bounded(request, MAX_BODY_BYTES)]
    if not (size := sum(map(len, parts))) and may_be_empty:
        parts = [b"{}"]
    return await offload.run(size, lambda: read(Body(_parse(b"".join(parts)), "", size))), size


def read_query(request: Request, *names: str) -> dict[str, str]:
    """Refuses any other name, since a misspelt filter would look like a larger result."""
    for name in request.query_params:
        if name not in names:
            raise FieldError(
                name, f"is not a parameter here. The parameters are {', '.join(names)}"
            )
    return dict(request.query_params)


def _parse(data: bytes) -> dict[str, Any]:
    too_deep = InvalidArgumentError(f"the body is nested more than {MAX_DEPTH} deep")
    try:
        body = offload.parse_request(data)
    except ValueError as error:
        raise InvalidArgumentError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(body, dict):
        raise InvalidArgumentError("the body must be a JSON object")
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        members = (x for each in level for x in (each.values() if isinstance(each, dict) else each))
        if not (level := [x for x in members if isinstance(x, dict | list)]):
            return body
    raise too_deep


def json_response(body: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(_dumps(body), status, headers, "application/json")


class Dialect:
    """How a protocol frames its events and its errors. This is that of OpenAI's completions."""

    ending = b"data: [DONE]\n\n"

    def frame(self, body: Any) -> bytes:
        return b"data: %s\n\n" % _dumps(body)

    def error(self, error: Exception) -> tuple[int, dict[str, Any]]:
        return describe(error)


class NamedEvents(Dialect):
    ending = b""

    def frame(self, body: Any) -> bytes:
        return b"event: %s\n%s" % (body["type"].encode(), super().frame(body))


OPENAI = Dialect()


def error_response(error: Exception, dialect: Dialect = OPENAI) -> Response:
    status, body = dialect.error(error)
    headers = {
        401: {"www-authenticate": "Bearer"},
        429: {"retry-after": "1"},
        503: {"retry-after": "1"},
    }
    return json_response(body, status, getattr(error, "headers", None) or headers.get(status))


class Answer(Response):
    """One body or, as a `stream`, server-sent events. The work is cancelled if the caller leaves.

    A body is a value, or its JSON as bytes.
    Nothing is sent before the first body is made, so that an early error gets its own status.
    """

    def __init__(
        self, bodies: AsyncGenerator[Any, None], *, stream: bool, dialect: Dialect = OPENAI
    ) -> None:
        super().__init__()
        self._bodies, self._stream, self._dialect = bodies, stream, dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._send(scope, receive, send))
        left = asyncio.ensure_future(receive())  # the body has been read, so this is the disconnect
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (work, left):
                task.cancel()
            await asyncio.gather(work, left, return_exceptions=True)

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            for start in range(0, len(data) or 1, _SEND_BYTES):
                end = start + _SEND_BYTES
                part = {"body": data[start:end], "more_body": more or end < len(data)}
                async with asyncio.timeout(STALL_SECONDS):
                    await send({"type": "http.response.body", **part})

        dialect = self._dialect
        async with aclosing(self._bodies) as bodies:
            try:
                first = (dialect.frame if self._stream else _dumps)(await anext(bodies))
            except Exception as error:
                return await error_response(error, dialect)(scope, receive, send)
            whole = [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(first)),
            ]
            headers = _STREAM_HEADERS if self._stream else whole
            await send({"type": "http.response.start", "status": 200, "headers": list(headers)})
            if not self._stream:
                return await write(first, more=False)
            await write(first)
            try:
                async for body in bodies:
                    await write(dialect.frame(body))
            except TimeoutError:
                return None
            except Exception as error:
                await write(dialect.frame(dialect.error(error)[1]))
            await write(dialect.ending, more=False)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    status, kind, code = next(row[1:] for row in _ERRORS if isinstance(error, row[0]))
    message = _PROMPT_TENSOR.sub("prompt", str(error))
    if isinstance(error, RouteError):
        status, message = error.status_code, error.detail
        kind = "invalid_request_error" if status < 500 else "server_error"
        code = "invalid_api_key" if status == 401 else None
        if status == 429:
            kind, code = "rate_limit_error", "rate_limit_exceeded"
    elif not isinstance(error, LoraplexError):
        log.error("a request failed", exc_info=error)
        message = f"the gateway failed with {type(error).__name__}. Its log has the details"
    elif error.reason == "context_length":
        code = "context_length_exceeded"
    elif error.reason in ("no_chat_template", "response_not_found"):
        code = error.reason
    param = getattr(error, "field", "model" if code == "model_not_found" else None)
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _dumps(body: Any) -> bytes:
    return body if isinstance(body, bytes) else offload.dump(body)
