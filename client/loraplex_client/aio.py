"""The asyncio client. Cancelling a task cancels its request."""

import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Any, Self

from loraplex_client import inputs, repository
from loraplex_client.errors import LoraplexError
from loraplex_client.grpc_transport import AsyncGrpcTransport
from loraplex_client.http_transport import AsyncHttpTransport
from loraplex_client.inputs import Prompt, Tools, Written
from loraplex_client.results import (
    Classification,
    Completion,
    StreamReader,
    Tensors,
    only_response,
    read_classification,
    read_completions,
)


class AsyncStream:
    """As Stream, with `async for`, `async with` and `aclose`."""

    def __init__(self, responses: AsyncGenerator[Tensors, None], num_samples: int) -> None:
        self._responses = responses
        self._reader = StreamReader(num_samples)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Completion:
        async for tensors in self._responses:
            return self._reader.read(tensors)
        self._reader.end()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        await self._responses.aclose()
        self._reader = StreamReader(0)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class AsyncClient:
    """As Client, for use within one event loop."""

    def __init__(
        self,
        url: str = inputs.DEFAULT_URL,
        model: str = inputs.DEFAULT_MODEL,
        timeout: float | None = None,
    ) -> None:
        is_http, address = inputs.split_url(url)
        transport = AsyncHttpTransport if is_http else AsyncGrpcTransport
        self._transport = transport(address, model, timeout)

    async def generate(
        self, prompt: Prompt, adapter: str | None = None, **options: Any
    ) -> Completion:
        inputs.require_one_sample(options)
        return (await self.generate_all(prompt, adapter, **options))[0]

    async def generate_all(
        self, prompt: Prompt, adapter: str | None = None, **options: Any
    ) -> list[Completion]:
        request = inputs.generation_inputs(prompt, adapter, False, **options)
        return read_completions(await self._ask(request))

    def stream(self, prompt: Prompt, adapter: str | None = None, **options: Any) -> AsyncStream:
        request = inputs.generation_inputs(prompt, adapter, True, **options)
        return AsyncStream(self._transport.call(request), inputs.count_samples(options))

    async def classify(
        self, prompt: Prompt, adapter: str | None = None, **options: Any
    ) -> Classification:
        request = inputs.reading_inputs("classify", prompt, adapter, **options)
        return read_classification(await self._ask(request))

    async def embed(
        self, prompt: Prompt, adapter: str | None = None, **options: Any
    ) -> list[float]:
        request = inputs.reading_inputs("embed", prompt, adapter, **options)
        return (await self._ask(request))["embedding"]

    async def adapters(self) -> list[dict[str, Any]]:
        return (await self._control(inputs.control_inputs("adapters")))["adapters"]

    async def info(self) -> dict[str, Any]:
        return await self._control(inputs.control_inputs("info"))

    async def tokenize(
        self,
        prompt: Written,
        adapter: str | None = None,
        *,
        tools: Tools | None = None,
    ) -> list[int]:
        return (await self._control(inputs.tokenize_inputs(prompt, adapter, tools)))["token_ids"]

    async def count_tokens(
        self,
        prompt: Written,
        adapter: str | None = None,
        *,
        tools: Tools | None = None,
    ) -> int:
        return len(await self.tokenize(prompt, adapter, tools=tools))

    async def models(self) -> list[dict[str, Any]]:
        models = repository.read_index(await self._transport.index())
        for model in models:
            # It may be another back end's, or have been unloaded just now.
            with contextlib.suppress(LoraplexError):
                if model["state"] == "ready":
                    info = await self._control(inputs.control_inputs("info"), model["name"])
                    model |= repository.facts(info)
        return models

    async def load_model(self, name: str) -> None:
        await self._transport.control(name, load=True)

    async def unload_model(self, name: str) -> None:
        repository.require_listed(name, await self._transport.index())
        await self._transport.control(name, load=False)

    async def is_ready(self) -> bool:
        return await self._transport.is_ready()

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ask(self, request: inputs.Inputs, model: str = "") -> Tensors:
        return only_response([tensors async for tensors in self._transport.call(request, model)])

    async def _control(self, request: inputs.Inputs, model: str = "") -> dict[str, Any]:
        return json.loads((await self._ask(request, model))["text_output"][0])
