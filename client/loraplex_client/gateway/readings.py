"""The routes that generate nothing: /classify, /v1/embeddings and /v1/rerank."""

import base64
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import numpy as np

from loraplex_client.errors import InvalidArgumentError, UnreachableError
from loraplex_client.gateway import offload
from loraplex_client.gateway.body import Body, FieldError
from loraplex_client.gateway.calls import Call, version_field
from loraplex_client.gateway.completions import merged, with_time_left
from loraplex_client.gateway.messages import read_messages
from loraplex_client.gateway.upstream import Upstream
from loraplex_client.results import Prediction, Tensors, read_classification

Json = dict[str, Any]
_Input = tuple[Any, str | None]  # a prompt, and the second text of a pair
_MAX_INPUTS, _IN_FLIGHT = 2048, 64
_MAX_NUMBERS, _MAX_QUERY_CHARACTERS = 16_000_000, 64 * 2**20  # over all of a request's inputs
_NUMBER_BYTES = 20
_IGNORED = ("request_id",)


@dataclass
class ReadingRequest:
    model: str | None
    task: str
    inputs: list[_Input]
    options: Json
    num_bytes: int
    entry: Callable[[int, Tensors], Json]  # for one input
    wrap: Callable[[list[Json]], Json] = lambda entries: {"object": "list", "data": entries}
    user: str | None = None


def read_classify(body: Body) -> ReadingRequest:
    given, messages = body.take("input", str, list), read_messages(body, required=False)
    if (given is None) == (messages is None):
        raise FieldError("input", "or messages is required, and not both")
    inputs: list[_Input] = [(messages, None)] if messages else _read_inputs(given, takes_pairs=True)
    variables = body.take("chat_template_kwargs", dict)
    return _finish(body, "classify", inputs, _classes, {"chat_template_kwargs": variables})


def read_embeddings(body: Body) -> ReadingRequest:
    inputs = _read_inputs(body.take("input", str, list, required=True), takes_pairs=False)
    is_packed = body.take_one_of("encoding_format", "float", "base64") == "base64"
    options = {
        "dimensions": body.take("dimensions", int),
        "prompt_name": body.take("prompt_name", str),
    }

    def entry(index: int, tensors: Tensors) -> Json:
        vector: Any = tensors["embedding"]
        if is_packed:
            vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
        return {"object": "embedding", "index": index, "embedding": vector}

    return _finish(body, "embed", inputs, entry, options)


def read_rerank(body: Body) -> ReadingRequest:
    query, listed = (
        body.take("query", str, required=True),
        body.take("documents", list, required=True),
    )
    texts = [own["text"] if isinstance(own, dict) and [*own] == ["text"] else own for own in listed]
    if not 0 < len(texts) <= _MAX_INPUTS or not all(isinstance(own, str) for own in texts):
        raise FieldError("documents", f'must be 1 to {_MAX_INPUTS} strings, or objects with "text"')
    if len(query) * len(texts) > _MAX_QUERY_CHARACTERS:
        raise FieldError("query", f"would be repeated for over {_MAX_QUERY_CHARACTERS} characters")
    if (count := body.take("top_n", int) or len(texts)) < 0:
        raise FieldError("top_n", "must not be negative")
    shows_texts = body.take("return_documents", bool) is not False

    def entry(index: int, tensors: Tensors) -> Json:
        if len(tensors["probs"]) != 1:
            raise InvalidArgumentError("reranking needs a model with one score. Use POST /classify")
        document = {"document": {"text": texts[index]}} if shows_texts else {}
        return {"index": index, "relevance_score": tensors["probs"][0], **document}

    asked = _finish(body, "classify", [(query, text) for text in texts], entry, {})
    asked.wrap = lambda all_: {
        "results": sorted(all_, key=lambda own: -own["relevance_score"])[:count]
    }
    return asked


async def answer(
    upstream: Upstream, call: Call, asked: ReadingRequest
) -> AsyncGenerator[bytes, None]:
    user = asked.user or (call.id if len(asked.inputs) > 1 else None)
    arrival, target = time.monotonic(), await upstream.aim(asked.model, call, user)

    async def ask(index: int) -> AsyncGenerator[tuple[int, Tensors], None]:
        prompt, pair = asked.inputs[index]
        options = with_time_left(asked.options, time.monotonic() - arrival) | {"pair": pair}
        size = asked.num_bytes // len(asked.inputs)
        responses = await offload.run(size, upstream.read, target, asked.task, prompt, options)
        async with aclosing(call.metered(responses)) as metered:
            async for tensors in metered:
                yield index, tensors

    entries, tokens, numbers = dict[int, Json](), 0, 0
    async with aclosing(merged(ask, len(asked.inputs), _IN_FLIGHT)) as responses:
        async for index, tensors in responses:
            own = sum(len(tensors.get(name, ())) for name in ("embedding", "logits", "probs"))
            if (numbers := numbers + own) > _MAX_NUMBERS:
                raise FieldError("input", f"gives over {_MAX_NUMBERS} numbers. Send fewer at once")
            entries[index] = await offload.run(own, asked.entry, index, tensors)
            tokens += tensors["num_input_tokens"][0]
    if len(entries) < len(asked.inputs):
        raise UnreachableError("the server closed a call without an answer")
    body = {
        "id": f"{asked.task}-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": asked.model or target.model,
        **version_field(call),
        **asked.wrap([entries[index] for index in sorted(entries)]),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    yield await offload.run(numbers * _NUMBER_BYTES + asked.num_bytes, offload.dump_large, body)


def _read_inputs(given: Any, *, takes_pairs: bool) -> list[_Input]:
    def is_list_of(kind: type, value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(type(own) is kind for own in value)

    inputs: list[_Input] = []
    for item in [given] if isinstance(given, str) or is_list_of(int, given) else given:
        if takes_pairs and isinstance(item, dict) and item.keys() == {"text", "text_pair"}:
            item = [item["text"], item["text_pair"]]
        if takes_pairs and is_list_of(str, item) and len(item) == 2:
            inputs.append((item[0], item[1]))
        elif isinstance(item, str) or is_list_of(int, item):
            inputs.append((item, None))
        else:
            kinds = "texts, lists of token ids" + ", or pairs of texts" * takes_pairs
            raise FieldError("input", f"must hold {kinds}")
    if not 0 < len(inputs) <= _MAX_INPUTS:
        raise FieldError("input", f"must hold 1 to {_MAX_INPUTS} inputs")
    return inputs


def _finish(
    body: Body, task: str, inputs: list[_Input], entry: Any, options: Json
) -> ReadingRequest:
    options |= {name: body.take(name) for name in ("truncate", "timeout_s", "cache_salt")}
    if (length := body.take("truncate_prompt_tokens", int)) == -1:  # vLLM's spelling
        options["truncate"] = True
    elif length is not None:
        raise FieldError("truncate_prompt_tokens", "is implemented only as -1")
    asked = ReadingRequest(body.take("model", str), task, inputs, options, body.num_bytes, entry)
    asked.user = body.take("user", str)
    body.finish(_IGNORED, {"priority": (0,), "add_special_tokens": (True,)})
    return asked


def _classes(index: int, tensors: Tensors) -> Json:
    def fields(row: Prediction) -> Json:
        return {"label": row.label, "probs": row.probs, "logits": row.logits}

    found = read_classification(tensors)
    entry = {"index": index, "num_classes": len(found.labels), "labels": found.labels}
    if "offsets" not in tensors:
        return entry | fields(found.rows[0])
    spans = [row.span or (0, 0) for row in found.rows]
    tokens = (
        fields(row) | {"start": a, "end": b} for row, (a, b) in zip(found.rows, spans, strict=True)
    )
    return entry | {"tokens": list(tokens)}
