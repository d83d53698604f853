"""The blocking client."""

import contextlib
import json
from collections.abc import Generator
from typing import Any, Self

from loraplex_client import inputs, repository
from loraplex_client.errors import LoraplexError
from loraplex_client.grpc_transport import GrpcTransport
from loraplex_client.http_transport import HttpTransport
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


class Stream:
    """The pieces of an answer. The request is sent when the first is asked for.

    Closing it, leaving its `with` block or dropping it cancels the request.
    """

    def __init__(self, responses: Generator[Tensors, None, None], num_samples: int) -> None:
        self._responses = responses
        self._reader = StreamReader(num_samples)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Completion:
        for tensors in self._responses:
            return self._reader.read(tensors)
        self._reader.end()
        raise StopIteration

    def close(self) -> None:
        self._responses.close()
        self._reader = StreamReader(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client:
    """Safe to share between threads.

    `url` is grpc://HOST:PORT or http://HOST:PORT, and `model` is the Triton model's name.
    `timeout` bounds a whole call over gRPC, and each wait for the server over HTTP.
    A prompt is a string, or a list of token ids, of chat messages, or of texts and images.
    An image is bytes, a pathlib.Path or a Pillow image.
    The options are `tools`, `echo`, and the sampling keys, such as max_tokens=64.
    """

    def __init__(
        self,
        url: str = inputs.DEFAULT_URL,
        model: str = inputs.DEFAULT_MODEL,
        timeout: float | None = None,
    ) -> None:
        is_http, address = inputs.split_url(url)
        self._transport = (HttpTransport if is_http else GrpcTransport)(address, model, timeout)

    def generate(self, prompt: Prompt, adapter: str | None = None, **options: Any) -> Completion:
        """The one sample of `generate_all`."""
        inputs.require_one_sample(options)
        return self.generate_all(prompt, adapter, **options)[0]

    def generate_all(
        self, prompt: Prompt, adapter: str | None = None, **options: Any
    ) -> list[Completion]:
        """All `n` samples, in order."""
        request = inputs.generation_inputs(prompt, adapter, False, **options)
        return read_completions(self._ask(request))

    def stream(self, prompt: Prompt, adapter: str | None = None, **options: Any) -> Stream:
        request = inputs.generation_inputs(prompt, adapter, True, **options)
        return Stream(self._transport.call(request), inputs.count_samples(options))

    def classify(
        self, prompt: Prompt, adapter: str | None = None, **options: Any
    ) -> Classification:
        """The options are `pair`, a second text, and `truncate`, `timeout_s` and `cache_salt`."""
        return read_classification(
            self._ask(inputs.reading_inputs("classify", prompt, adapter, **options))
        )

    def embed(self, prompt: Prompt, adapter: str | None = None, **options: Any) -> list[float]:
        """The options are `prompt_name`, `dimensions`, `truncate`, `timeout_s` and `cache_salt`."""
        return self._ask(inputs.reading_inputs("embed", prompt, adapter, **options))["embedding"]

    def adapters(self) -> list[dict[str, Any]]:
        return self._control(inputs.control_inputs("adapters"))["adapters"]

    def info(self) -> dict[str, Any]:
        """The model's facts, and the state of whichever instance answers."""
        return self._control(inputs.control_inputs("info"))

    def tokenize(
        self,
        prompt: Written,
        adapter: str | None = None,
        *,
        tools: Tools | None = None,
    ) -> list[int]:
        return self._control(inputs.tokenize_inputs(prompt, adapter, tools))["token_ids"]

    def count_tokens(
        self,
        prompt: Written,
        adapter: str | None = None,
        *,
        tools: Tools | None = None,
    ) -> int:
        return len(self.tokenize(prompt, adapter, tools=tools))

    def models(self) -> list[dict[str, Any]]:
        """Every model of the server. A ready Loraplex has its `context_length` and other facts."""
        models = repository.read_index(self._transport.index())
        for model in models:
            # It may be another back end's, or have been unloaded just now.
            with contextlib.suppress(LoraplexError):
                if model["state"] == "ready":
                    info = self._control(inputs.control_inputs("info"), model["name"])
                    model |= repository.facts(info)
        return models

    def load_model(self, name: str) -> None:
        """Returns once it is ready. The server must allow model control."""
        self._transport.control(name, load=True)

    def unload_model(self, name: str) -> None:
        """It takes no more requests, and frees its memory when the open ones have ended."""
        repository.require_listed(name, self._transport.index())
        self._transport.control(name, load=False)

    def is_ready(self) -> bool:
        return self._transport.is_ready()

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, request: inputs.Inputs, model: str = "") -> Tensors:
        return only_response(list(self._transport.call(request, model)))

    def _control(self, request: inputs.Inputs, model: str = "") -> dict[str, Any]:
        return json.loads(self._ask(request, model)["text_output"][0])
