"""Reads a Triton request's tensors and parameters."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, StrictStr

from loraplex.engine import Request
from loraplex.inputs.chunks import pair_chunks
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import parse_json, parse_object
from loraplex.runtime.validation import Rule
from loraplex.runtime.values import FLAG, format_size
from loraplex.sampling import values

_PROMPTS = ("text_input", "input_ids", "messages", "chunks")
_FOR_CONTROL = ("adapter_id", "lora_name", "adapter_patterns", "tools", "chat_template_kwargs")
_OMIT = "omit_unchanged"
_PATTERNS = Rule(
    Annotated[list[Annotated[StrictStr, Field(max_length=512)]], Field(max_length=1024)],
    "a list of up to 1024 strings, each of up to 512 characters",
    shows_value=False,
)
OPTIONS: dict[str, values.Reader] = {
    "user": values.salt,
    "tenant": values.salt,
    "tenant_weight": values.real(0.001, 1000),
    **dict.fromkeys(
        ("add_special_tokens", "add_generation_prompt", "continue_final_message"), values.boolean
    ),
}
# For the others it is 1 MiB. The largest are those that may hold pictures.
_MAX_BYTES = {
    **dict.fromkeys(("messages", "chunks", "image", "control"), 128 * 2**20),
    **dict.fromkeys(("text_input", "text_pair", "input_ids"), 16 * 2**20),
    **dict.fromkeys(("tools", "sampling_parameters"), 4 * 2**20),
}


@dataclass(frozen=True, eq=False)
class Control:
    """A question about the server, rather than a prompt."""

    fields: dict[str, Any]


class Cancel:
    """Ends the open requests that have this one's id."""


def omits_unchanged(parameters: str) -> bool:
    """Call it after `read_request`, which has checked them."""
    return _OMIT in parameters and FLAG(_OMIT, json.loads(parameters).get(_OMIT, False))


def read_request(tensors: Mapping[str, np.ndarray], parameters: str) -> Request | Control | Cancel:
    """`parameters` is the request's parameters as JSON. The result shares no memory with Triton."""
    for name, tensor in tensors.items():
        if len(tensor) != 1:
            raise InvalidArgumentError(
                f"{name} holds a batch of {len(tensor)}: send each prompt as its own request"
            )
        _check_size(name, sum(map(len, tensor.flat)) if tensor.dtype == object else tensor.nbytes)
    _check_size("sampling_parameters", len(parameters))
    fields = parse_object(parameters or "{}", "the request's parameters")
    if fields.get("cancel") is True:
        return Cancel()
    fields.pop(_OMIT, None)
    if ("chunks" in tensors) != ("chunk_types" in tensors):
        raise InvalidArgumentError("chunks and chunk_types go together: give both")
    given = [name for name in (*_PROMPTS, "control") if name in tensors]
    if len(given) != 1:
        raise InvalidArgumentError(
            f"give exactly one of {', '.join(_PROMPTS)} and control, "
            f"not {' and '.join(given) or 'none'}"
        )

    def text(name: str) -> str | None:
        try:
            return tensors[name].item().decode() if name in tensors else None
        except UnicodeDecodeError as error:
            raise InvalidArgumentError(f"{name} is not valid UTF-8 at byte {error.start}") from None

    def flag(name: str, default: bool) -> bool:
        return bool(tensors[name].item()) if name in tensors else default

    messages, tools = text("messages"), text("tools")
    sampling = _merge_sampling(text("sampling_parameters"), fields)
    if (control := text("control")) is not None:
        beside = {"adapter_id": text("adapter_id"), "tools": tools}
        return _read_control(control, [*sampling.items(), *beside.items()])
    lists = [tensors[name][0].tolist() for name in ("chunks", "chunk_types") if name in tensors]
    variables = sampling.pop("chat_template_kwargs", None)
    if isinstance(variables, str):
        variables = parse_json(variables, "chat_template_kwargs")
    return Request(
        **take_options(sampling),
        chat_template_kwargs=variables,
        adapter_patterns=read_patterns(sampling.pop("adapter_patterns", None)),
        text=text("text_input"),
        input_ids=tensors["input_ids"][0].tolist() if "input_ids" in tensors else None,
        messages=None if messages is None else parse_json(messages, "messages") or [],
        chunks=pair_chunks(*lists) if lists else None,
        tools=parse_json(tools, "tools") if tools else None,
        adapter=text("adapter_id"),
        sampling=sampling,
        stream=flag("stream", False),
        echo=not flag("exclude_input_in_output", True),
        task=text("task") or "generate",
        text_pair=text("text_pair"),
    )


def _read_control(source: str, beside: Iterable[tuple[str, Any]]) -> Control:
    """Of the request's other inputs, refuses those that would have changed the answer."""
    fields = parse_object(source, "control")
    for key, value in () if fields.get("op") == "info" else beside:
        if value and key in _FOR_CONTROL and fields.get(key) != value:
            name = "adapter_id" if key == "lora_name" else key
            raise InvalidArgumentError(f"{key} is not read beside control: put {name} in its JSON")
    return Control(fields)


def _check_size(name: str, size: int) -> None:
    if size > (limit := _MAX_BYTES.get(name, 2**20)):
        raise InvalidArgumentError(
            f"{name} has {format_size(size)}, and the limit is {format_size(limit)}"
        )


def take_options(keys: dict[str, Any]) -> dict[str, Any]:
    """Removes the keys that are fields of a `Request`, and returns them checked."""
    given = {name: keys.pop(name, None) for name in OPTIONS}
    return {name: OPTIONS[name](name, value) for name, value in given.items() if value is not None}


def read_patterns(value: Any) -> list[str] | None:
    if value is None:
        return None
    patterns = parse_json(value, "adapter_patterns") if isinstance(value, str) else value
    return _PATTERNS("adapter_patterns", patterns)


def _merge_sampling(tensor: str | None, parameters: Mapping[str, Any]) -> dict[str, Any]:
    sampling = parse_object(tensor or "{}", "sampling_parameters")
    for key, value in parameters.items():
        if key.startswith("triton_"):
            continue  # reserved for Triton's own use
        if sampling.get(key) not in (None, value):
            raise InvalidArgumentError(
                f"{shown(key)} differs between sampling_parameters and the request's parameters"
            )
        sampling[key] = value
    return sampling
