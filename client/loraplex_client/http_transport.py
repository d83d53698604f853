"""HTTP, through Triton's generate routes. Its /infer route refuses decoupled models."""

import json
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import httpx

from loraplex_client.errors import (
    InvalidArgumentError,
    LoraplexError,
    UnreachableError,
    error_from_message,
)
from loraplex_client.inputs import Inputs, is_loopback, without_bytes
from loraplex_client.repository import control_error
from loraplex_client.results import Tensors

# Triton's refusal of a large body names this flag.
_TRITON_CAP = b"--http-max-input-size"
_TOO_LARGE = (
    "the request is too large for HTTP. Triton takes 64 MiB unless --http-max-input-size is "
    "raised, and a proxy may take less. Use a grpc:// URL, which also sends images without base64"
)


class HttpTransport:
    def __init__(self, url: str, model: str, timeout: float | None) -> None:
        self._url, self._model = url, model
        self._http = httpx.Client(**_options(url, timeout))

    def call(self, inputs: Inputs, model: str = "") -> Generator[Tensors, None, None]:
        with (
            _typed_errors(self._url),
            self._http.stream(**_request(model or self._model, inputs)) as response,
        ):
            body = _Body(response)
            for data in response.iter_bytes():
                yield from body.feed(data)
            yield from body.end()

    def is_ready(self) -> bool:
        try:
            return self._http.get(_route(self._model, "ready")).is_success
        except httpx.TransportError:
            return False

    def index(self) -> list[dict[str, Any]]:
        with _typed_errors(self._url):
            return _read_answer(self._http.post("repository/index"))

    def control(self, model: str, *, load: bool) -> None:
        with _typed_errors(self._url):
            _read_answer(self._http.post(_control_route(model, load)))

    def close(self) -> None:
        self._http.close()


class AsyncHttpTransport:
    def __init__(self, url: str, model: str, timeout: float | None) -> None:
        self._url, self._model = url, model
        self._http = httpx.AsyncClient(**_options(url, timeout))

    async def call(self, inputs: Inputs, model: str = "") -> AsyncGenerator[Tensors, None]:
        with _typed_errors(self._url):
            async with self._http.stream(**_request(model or self._model, inputs)) as response:
                body = _Body(response)
                async for data in response.aiter_bytes():
                    for tensors in body.feed(data):
                        yield tensors
                for tensors in body.end():
                    yield tensors

    async def is_ready(self) -> bool:
        try:
            return (await self._http.get(_route(self._model, "ready"))).is_success
        except httpx.TransportError:
            return False

    async def index(self) -> list[dict[str, Any]]:
        with _typed_errors(self._url):
            return _read_answer(await self._http.post("repository/index"))

    async def control(self, model: str, *, load: bool) -> None:
        with _typed_errors(self._url):
            _read_answer(await self._http.post(_control_route(model, load)))

    async def close(self) -> None:
        await self._http.aclose()


class _Body:
    """Server-sent events, or one JSON object.

    Split as bytes: httpx's lines also end at characters such as U+2028, which text may hold.
    """

    def __init__(self, response: httpx.Response) -> None:
        self._status = response.status_code
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Tensors]:
        start = max(0, len(self._buffer) - 1)  # no event ends before this
        self._buffer += data
        while self._buffer.startswith(b"data:") and (end := self._buffer.find(b"\n\n", start)) > 0:
            event, start = bytes(self._buffer[len(b"data:") : end]), 0
            del self._buffer[: end + 2]
            yield self._read(event)

    def end(self) -> Iterator[Tensors]:
        if self._buffer.strip() or self._status != httpx.codes.OK:
            yield self._read(bytes(self._buffer))

    def _read(self, source: bytes) -> Tensors:
        if self._status == 413 or (self._status != httpx.codes.OK and _TRITON_CAP in source):
            raise InvalidArgumentError(_TOO_LARGE)
        try:
            fields = dict(json.loads(source))
        except (ValueError, TypeError):
            raise _foreign(self._status, source) from None
        if "error" in fields or self._status != httpx.codes.OK:
            raise error_from_message(str(fields.get("error", fields)))
        # The routes turn a tensor of one element into a scalar.
        return {name: x if isinstance(x, list) else [x] for name, x in fields.items()}


def _options(url: str, timeout: float | None) -> dict[str, Any]:
    return {
        "base_url": f"{url}/v2",
        "trust_env": not is_loopback(url),
        "timeout": httpx.Timeout(timeout, connect=10),
        # Each request holds a connection while it runs, so a limit would cap the batch.
        "limits": httpx.Limits(max_connections=None),
    }


def _route(model: str, action: str) -> str:
    return f"models/{quote(model, safe='')}/{action}"


def _control_route(model: str, load: bool) -> str:
    return f"repository/{_route(model, 'load' if load else 'unload')}"


def _read_answer(response: httpx.Response) -> Any:
    try:
        answer = response.json() if response.content else None
        if not response.is_success:
            raise control_error(str(dict(answer or {})["error"]))
    except (ValueError, TypeError, KeyError):
        raise _foreign(response.status_code, response.content) from None
    return answer


def _foreign(status: int, body: bytes) -> LoraplexError:
    return LoraplexError(f"HTTP {status}, not from Triton: {body[:200]!r}")


def _request(model: str, inputs: Inputs) -> dict[str, Any]:
    route = "generate_stream" if inputs.get("stream") else "generate"
    return {"method": "POST", "url": _route(model, route), "json": without_bytes(inputs)}


@contextmanager
def _typed_errors(url: str) -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise UnreachableError(f"no answer from {url}: {error!r}") from None
