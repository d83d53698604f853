"""Calls a gateway over HTTP, and turns its errors back into ours."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from loraplex_client.errors import (
    InvalidArgumentError,
    LoraplexError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
    UnreachableError,
)
from loraplex_client.inputs import is_loopback

DEFAULT_GATEWAY = "http://127.0.0.1:9000"
_KINDS = {404: NotFoundError, 429: OverloadedError, 503: UnavailableError}


def client_options(url: str, key: str | None) -> dict[str, Any]:
    """For httpx. The URL may end in /v1, as OpenAI's clients want it."""
    if key and not (key.isascii() and key.isprintable()):
        raise InvalidArgumentError("a key has only printable ASCII characters")
    base = url.rstrip("/").removesuffix("/v1")
    return {
        "base_url": base,
        "headers": {"authorization": f"Bearer {key.strip()}"} if key else {},
        "timeout": httpx.Timeout(None, connect=10),
        "trust_env": not is_loopback(base),
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=None),
    }


@contextmanager
def reaching(url: str) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise UnreachableError(f"no answer from a gateway at {url}: {error}") from None


def call_gateway(method: str, url: str, key: str | None, route: str, **options: Any) -> Any:
    with reaching(url), httpx.Client(**client_options(url, key)) as http:
        return checked(http.request(method, route, timeout=600, **options)).json()


def checked(reply: httpx.Response) -> httpx.Response:
    """Its body must have been read if it is an error."""
    if reply.is_success:
        return reply
    message = f"{reply.url.host} answered {reply.status_code}, and may be no Loraplex gateway"
    code = None
    with suppress(ValueError, TypeError, KeyError):
        message, code = (reply.json()["error"][key] for key in ("message", "code"))
    if reply.status_code == 401:
        message = (
            "the gateway needs a valid key. Give --api-key or --admin-key, or set its variable"
        )
    usual = InvalidArgumentError if reply.is_client_error else LoraplexError
    error = _KINDS.get(reply.status_code, usual)(message)
    error.reason = code
    raise error
