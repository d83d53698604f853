"""HTTP's side of a call: bounded bodies, OpenAI's errors, and answers that end with the caller."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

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

log = logging.getLogger(__name__)

MAX_BODY_BYTES, MAX_DEPTH = 64 * 2**20, 64
# A reader that takes nothing for this long is dropped, or its answer would be kept for ever.
STALL_SECONDS = 60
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


async def read_json(request: Request) -> dict[str, Any]:
    data = b"".join([part async for part in bounded(request, MAX_BODY_BYTES)])
    too_deep = InvalidArgumentError(f"the body is nested more than {MAX_DEPTH} deep")
    try:
        body = json.loads(data)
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


def error_response(error: Exception) -> Response:
    status, body = _describe(error)
    headers = {
        401: {"www-authenticate": "Bearer"},
        429: {"retry-after": "1"},
        503: {"retry-after": "1"},
    }
    return json_response(body, status, headers.get(status))


class Answer(Response):
    """One body or, as a `stream`, server-sent events. The work is cancelled if the caller leaves.

    Nothing is sent before the first body is made, so that an early error gets its own status.
    """

    def __init__(self, bodies: AsyncGenerator[Any, None], *, stream: bool) -> None:
        super().__init__()
        self._bodies, self._stream = bodies, stream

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
        async def event(data: bytes, *, more: bool = True) -> None:
            async with asyncio.timeout(STALL_SECONDS):
                await send(
                    {
                        "type": "http.response.body",
                        "body": b"data: %s\n\n" % data,
                        "more_body": more,
                    }
                )

        async with aclosing(self._bodies) as bodies:
            try:
                first = await anext(bodies)
            except Exception as error:
                return await error_response(error)(scope, receive, send)
            if not self._stream:
                return await json_response(first)(scope, receive, send)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await event(_dumps(first))
            try:
                async for body in bodies:
                    await event(_dumps(body))
            except TimeoutError:
                return None
            except Exception as error:
                await event(_dumps(_describe(error)[1]))
            await event(b"[DONE]", more=False)


def _describe(error: Exception) -> tuple[int, dict[str, Any]]:
    status, kind, code = next(row[1:] for row in _ERRORS if isinstance(error, row[0]))
    message = str(error)
    if isinstance(error, RouteError):
        status, message, kind = error.status_code, error.detail, "invalid_request_error"
        code = "invalid_api_key" if status == 401 else None
    elif not isinstance(error, LoraplexError):
        log.error("a request failed", exc_info=error)
        message = f"the gateway failed: {type(error).__name__}"
    elif status == 400 and "model's context" in message:
        code = "context_length_exceeded"
    param = getattr(error, "field", "model" if code == "model_not_found" else None)
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _dumps(body: Any) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()
