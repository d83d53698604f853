"""Lays out the engine's outputs as a response's tensors."""

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from loraplex.engine import Output
from loraplex.serving.contract import OUTPUTS, Tensor

_NUMPY_TYPES = {"STRING": object, "INT32": np.int32, "UINT32": np.uint32, "FP32": np.float32}
_STEADY = (
    *("index", "adapter_digest", "adapter_version", "call_format"),
    *("num_input_tokens", "num_cached_tokens", "num_output_tokens"),
)


def output_arrays(outputs: Sequence[Output], requested: Container[str]) -> dict[str, np.ndarray]:
    """One response: a streamed sample's news, or all the samples of an unstreamed request."""
    return to_arrays(output_values(outputs, requested), requested)


class ChangedArrays:
    """As `output_arrays`, for one stream. Triton takes tens of microseconds over each tensor."""

    def __init__(self) -> None:
        self._last: dict[str, list[Any]] = {}

    def __call__(
        self, outputs: Sequence[Output], requested: Container[str]
    ) -> dict[str, np.ndarray]:
        last, self._last = self._last, (values := output_values(outputs, requested))
        changed = {
            name: x for name, x in values.items() if name not in _STEADY or x != last.get(name)
        }
        return to_arrays(changed, requested)


def output_values(outputs: Sequence[Output], requested: Container[str]) -> dict[str, list[Any]]:
    first = outputs[0]
    values: dict[str, list[Any]] = {
        "text_output": [output.text for output in outputs],
        "token_ids": [token for output in outputs for token in output.token_ids],
        "index": [first.index],
        "adapter_digest": [first.adapter_digest],
        "num_input_tokens": [first.num_input_tokens],
        "num_cached_tokens": [first.num_cached_tokens],
        "num_output_tokens": [len(output.token_ids) for output in outputs],
    }
    if first.finish_reason:
        values["finish_reason"] = [output.finish_reason for output in outputs]
    if first.logprobs is not None:
        values["token_logprobs"] = [x for output in outputs for x in output.token_logprobs or ()]
    if first.logprobs is not None and "logprobs" in requested:
        values["logprobs"] = [dump_entries(output.logprobs or ()) for output in outputs]
    if first.prompt_logprobs is not None:
        values["prompt_logprobs"] = [dump_entries(first.prompt_logprobs)]
    lists = ("embedding", "labels", "prompt_token_ids")
    values |= {name: own for name in lists if (own := getattr(first, name))}
    values |= {
        name: [x] for name in ("adapter_version", "call_format") if (x := getattr(first, name))
    }
    for name in ("thinking", "num_thinking_tokens", "stop_string"):
        if any(each := [getattr(output, name) for output in outputs]):
            values[name] = each
    for name in ("logits", "probs", "offsets"):
        if rows := getattr(first, name):
            values[name] = [number for row in rows for number in row]
    return values


def dump_entries(entries: Iterable[object]) -> str:
    """A JSON list. One call for a million scores would keep the GIL from the engine to its end."""
    return f"[{', '.join([json.dumps(entry) for entry in entries])}]"


def to_arrays(
    values: Mapping[str, list[Any]], requested: Container[str], tensors: Sequence[Tensor] = OUTPUTS
) -> dict[str, np.ndarray]:
    """Only those asked for: Triton 2.51 frees the others without holding the GIL."""
    types = {tensor.name: _NUMPY_TYPES[tensor.data_type] for tensor in tensors}
    return {
        name: np.array([[x.encode() if isinstance(x, str) else x for x in row]], types[name])
        for name, row in values.items()
        if name in requested
    }
