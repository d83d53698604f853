"""Turns a call's arguments into the model's inputs, and a URL into its transport."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any
from urllib.parse import urlsplit

from loraplex_client.errors import InvalidArgumentError
from loraplex_client.images import IMAGE_TYPE, Image, data_url, image_bytes, is_image

DEFAULT_URL = "grpc://127.0.0.1:8001"
DEFAULT_MODEL = "loraplex"

# Text, chat messages, or texts and images in order.
Written = str | Sequence[Mapping[str, Any]] | Sequence[str | Image]
Prompt = Written | Sequence[int]
Tools = Sequence[Mapping[str, Any]]
Inputs = dict[str, Any]  # each a string, a boolean, or a list of numbers, strings or bytes


def split_url(url: str) -> tuple[bool, str]:
    """Whether it means HTTP, and the address as that transport wants it."""
    scheme, _, address = url.rstrip("/").rpartition("://")
    if scheme not in ("", "grpc", "http", "https"):
        raise InvalidArgumentError(f"the URL must start with grpc://, http:// or https://: {url}")
    return (True, f"{scheme}://{address}") if scheme.startswith("http") else (False, address)


def is_loopback(address: str) -> bool:
    """Then no proxy that the environment names could reach it."""
    host = urlsplit(address if "://" in address else f"//{address}").hostname or ""
    return host in ("localhost", "::1") or re.fullmatch(r"127(\.\d+){3}", host) is not None


def generation_inputs(
    prompt: Prompt,
    adapter: str | None,
    stream: bool,
    /,
    tools: Tools | None = None,
    echo: bool = False,
    **sampling: Any,
) -> Inputs:
    # Always the same inputs, because Triton batches together only requests that agree in them.
    inputs: Inputs = {
        **_prompt_input(prompt),
        "adapter_id": adapter or "",
        "tools": _to_json(tools) if tools else "",
        "stream": stream,
        "sampling_parameters": _to_json(sampling),
        "exclude_input_in_output": not echo,
    }
    for name, value in inputs.items():
        for text in value if name == "chunks" else [value]:
            if isinstance(text, str) and text.encode(errors="ignore").decode() != text:
                raise InvalidArgumentError(f"{name} is not valid UTF-8")
    return inputs


def reading_inputs(
    task: str, prompt: Prompt, adapter: str | None, /, pair: str | None = None, **options: Any
) -> Inputs:
    """For the tasks that generate nothing."""
    inputs = generation_inputs(prompt, adapter, False, **options) | {"task": task}
    if pair is not None and (
        not isinstance(pair, str) or pair.encode(errors="ignore").decode() != pair
    ):
        raise InvalidArgumentError("pair must be a string of valid UTF-8")
    return inputs if pair is None else inputs | {"text_pair": pair}


def without_bytes(inputs: Inputs) -> Inputs:
    """For JSON, in which a chunk's bytes must be base64."""
    if "chunks" not in inputs:
        return inputs
    pairs = [
        (base64.b64encode(data).decode(), f"{kind};base64")
        if isinstance(data, bytes)
        else (data, kind)
        for data, kind in zip(inputs["chunks"], inputs["chunk_types"], strict=True)
    ]
    return inputs | {
        "chunks": [data for data, _ in pairs],
        "chunk_types": [kind for _, kind in pairs],
    }


def control_inputs(op: str, **arguments: Any) -> Inputs:
    given = {name: value for name, value in arguments.items() if value is not None}
    return {"control": _to_json({"op": op, **given})}


def tokenize_inputs(prompt: Written, adapter: str | None, tools: Tools | None) -> Inputs:
    if isinstance(prompt, str):
        form: Inputs = {"text": prompt}
    elif all(isinstance(item, Mapping) for item in prompt):
        form = {"messages": prompt}
    else:
        form = without_bytes(_prompt_input(prompt))
    return control_inputs("tokenize", adapter_id=adapter, tools=tools, **form)


def count_samples(options: Mapping[str, Any]) -> int:
    """A bad `n` counts as 1, and is left for the server to refuse."""
    try:
        return int(options.get("n") or 1)
    except (TypeError, ValueError):
        return 1


def require_one_sample(options: Mapping[str, Any]) -> None:
    if count_samples(options) > 1:
        raise InvalidArgumentError("generate returns one sample: call generate_all for n of them")


def _prompt_input(prompt: Any) -> Inputs:
    if isinstance(prompt, str):
        return {"text_input": prompt}
    if is_image(prompt):
        raise InvalidArgumentError("a prompt is no lone image: put it in a list, with any text")
    items = list(prompt)
    if not items:
        raise InvalidArgumentError("the prompt is empty")
    if all(isinstance(item, Mapping) for item in items):
        return {"messages": _to_json(items)}
    if all(isinstance(item, str) or is_image(item) for item in items):
        return {
            "chunks": [item if isinstance(item, str) else image_bytes(item) for item in items],
            "chunk_types": [
                "text/plain" if isinstance(item, str) else IMAGE_TYPE for item in items
            ],
        }
    if not all(isinstance(item, Integral) for item in items):
        raise InvalidArgumentError(
            "a prompt is a string, or a list of token ids, of chat messages, or of texts and images"
        )
    if not all(abs(token) < 2**31 for token in items):
        raise InvalidArgumentError("the prompt has a token id outside the vocabulary")
    return {"input_ids": [int(token) for token in items]}


def _to_json(value: Any) -> str:
    def plain(item: Any) -> Any:
        if is_image(item):
            return data_url(item)
        if not hasattr(item, "tolist"):  # NumPy's numbers and arrays have it
            raise InvalidArgumentError(f"cannot send {item!r} as JSON")
        return item.tolist()

    return json.dumps(value, default=plain)
