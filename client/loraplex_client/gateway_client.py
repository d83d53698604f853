"""The parts of `Client` and `AsyncClient` that the commands use, over a gateway's routes."""

import json
from collections.abc import AsyncIterator, Generator
from contextlib import closing
from typing import Any, Self

import httpx

from loraplex_client import inputs
from loraplex_client.errors import (
    InvalidArgumentError,
    LoraplexError,
    NotFoundError,
    UnreachableError,
)
from loraplex_client.gateway_http import checked, client_options, reaching
from loraplex_client.results import Completion

Json = dict[str, Any]


def is_gateway(url: str) -> bool:
    """Triton answers /v2, and a gateway gives every response an id."""
    if not inputs.split_url(url)[0]:
        return False
    with reaching(url), httpx.Client(**client_options(url, None)) as http:
        reply = http.get("/v2", timeout=10)
    return not reply.is_success and "x-request-id" in reply.headers


class GatewayClient:
    def __init__(self, url: str, model: str, key: str | None) -> None:
        self._url, self._model, self._options = url, model, client_options(url, key)
        self._http = httpx.Client(**self._options)
        self._async_http: httpx.AsyncClient | None = None
        self._cards: list[Json] = self._ask("GET", "/v1/adapters?limit=0")["models"]

    def models(self) -> list[Json]:
        return [card | {"state": "ready"} for card in self._cards]

    def info(self) -> Json:
        """With one model, its name may be left out."""
        for card in self._cards:
            if card["name"] == self._model or (len(self._cards), self._model) == (
                1,
                inputs.DEFAULT_MODEL,
            ):
                return card
        names = ", ".join(card["name"] for card in self._cards)
        raise NotFoundError(f"the server has no model {self._model!r}. Give --name, of {names}")

    def adapters(self) -> list[Json]:
        model, listed = self.info()["name"], self._ask("GET", "/v1/adapters")["data"]
        prefix = f"{model}/" * (len(self._cards) > 1)
        return [x | {"name": x["name"].removeprefix(prefix)} for x in listed if x["model"] == model]

    def tokenize(self, prompt: list[Json], adapter: str | None = None) -> list[int]:
        body = {"model": self._name(adapter), "messages": prompt}
        return self._ask("POST", "/tokenize", json=body)["tokens"]

    def stream(self, prompt: Any, adapter: str | None = None, **sampling: Any) -> closing[Any]:
        def pieces() -> Generator[Completion, None, None]:
            with (
                reaching(self._url),
                self._http.stream(**self._request(prompt, adapter, sampling)) as reply,
            ):
                if not reply.is_success:
                    reply.read()
                for line in checked(reply).iter_lines():
                    if (piece := _read_event(line)) and piece.finish_reason:
                        yield piece
                        return
                    yield from [piece] if piece else []
            raise UnreachableError("the stream ended before the answer did")

        return closing(pieces())

    async def stream_async(
        self, prompt: Any, adapter: str | None = None, **sampling: Any
    ) -> AsyncIterator[Completion]:
        assert self._async_http is not None
        request, last = self._request(prompt, adapter, sampling | {"return_token_ids": True}), None
        with reaching(self._url):
            async with self._async_http.stream(**request) as reply:
                if not reply.is_success:
                    await reply.aread()
                async for line in checked(reply).aiter_lines():
                    if piece := _read_event(line):
                        yield (last := piece)
        if not (last and last.finish_reason):
            raise UnreachableError("the stream ended before the answer did")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    async def __aenter__(self) -> Self:
        self._async_http = httpx.AsyncClient(**self._options)
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._async_http is not None
        await self._async_http.aclose()

    def _name(self, adapter: str | None) -> str | None:
        if len(self._cards) == 1:
            self.info()  # which refuses a wrong name
            return adapter
        if adapter and self._model == inputs.DEFAULT_MODEL:
            return adapter  # which the gateway finds on whichever model has it
        return "/".join(filter(None, (self.info()["name"], adapter)))

    def _request(self, prompt: Any, adapter: str | None, sampling: Json) -> Json:
        """A completion gets the engine's default length, since OpenAI's is only 16 tokens."""
        given = inputs.generation_inputs(prompt, None, True)
        body = {"model": self._name(adapter), "stream": True} | sampling
        if "chunks" in given:
            raise InvalidArgumentError("a gateway takes images only in a chat, so leave out --raw")
        if "messages" in given:
            return {
                "method": "POST",
                "url": "/v1/chat/completions",
                "json": body | {"messages": json.loads(given["messages"])},
            }
        return {
            "method": "POST",
            "url": "/v1/completions",
            "json": {"max_tokens": 256, "prompt": prompt} | body,
        }

    def _ask(self, method: str, route: str, **options: Any) -> Json:
        with reaching(self._url):
            return checked(self._http.request(method, route, **options)).json()


def _read_event(line: str) -> Completion | None:
    if not line.startswith("data: {"):
        return None
    if "error" in (event := json.loads(line.removeprefix("data: "))):
        raise LoraplexError(event["error"]["message"])
    (choice,) = event["choices"]
    text = choice["text"] if "text" in choice else choice["delta"].get("content", "")
    token_ids, reason = choice.get("token_ids", []), choice["finish_reason"]
    return Completion(text, token_ids, 0, reason, None, None, None, "", 0, 0)
