"""Requests and responses as the clients of Triton's vLLM backend know them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loraplex.engine import Chunk, Output, Request
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import parse_object
from loraplex.serving.contract import VLLM_OUTPUTS
from loraplex.serving.inputs import read_request
from loraplex.serving.outputs import dump_entries, to_arrays

# That backend uses vLLM's own defaults, whatever generation_config.json says.
_DEFAULTS = {"max_tokens": 16, "use_generation_config": False}
# vLLM's sampling keys that Loraplex lacks, with the values at which they do nothing.
_NEUTRAL = {
    "bad_words": "[]",
    "detokenize": "true",
    "early_stopping": "false",
    "include_stop_str_in_output": "false",
    "length_penalty": "1",
    "spaces_between_special_tokens": "true",
    "use_beam_search": "false",
}
_GUIDES = {"json": "json_schema", "regex": "regex", "choice": "choice"}
# They choose among vLLM's grammar libraries.
_GUIDE_BACKEND = ("backend", "backend_was_auto", "disable_fallback")


class VllmCall:
    """One request, and what its responses remember."""

    def __init__(
        self, tensors: Mapping[str, np.ndarray], parameters: str, image_placeholder: str | None
    ) -> None:
        flags = {name: tensor for name, tensor in tensors.items() if name.startswith("return_")}
        self._wanted = {name.removeprefix("return_") for name in flags if flags[name].item()}
        if "sampling_parameters" in tensors:
            parameters = ""  # that backend then ignores them, and its clients send both
        request = read_request({name: tensor[None] for name, tensor in tensors.items()}, parameters)
        if not isinstance(request, Request):
            raise InvalidArgumentError("this model cannot cancel by id: cancel the stream")
        sampling = _read_sampling(request.sampling)
        self._lists_logprobs = sampling.get("logprobs") is not None
        if "cumulative_logprob" in self._wanted and not self._lists_logprobs:
            sampling["logprobs"] = 0
        echo = request.echo if "exclude_input_in_output" in tensors else not request.stream
        self._echo = (request.text or "") if echo else ""
        self.request = replace(request, sampling=sampling, echo=False)
        if "image" in tensors and len(tensors["image"]):
            chunks = _interleave(request.text or "", tensors["image"].tolist(), image_placeholder)
            self.request = replace(self.request, text=None, chunks=chunks)
        self._sums: dict[int, float] = {}
        self._reasons: dict[int, str | None] = {}

    def arrays(self, outputs: Sequence[Output], requested: frozenset[str]) -> dict[str, np.ndarray]:
        """Every tensor has an element for each sample, whether or not that has news."""
        count, news = int(float(self.request.sampling.get("n") or 1)), {o.index: o for o in outputs}
        samples = [news.get(i) or Output(i, 0, "", logprobs=[]) for i in range(count)]
        texts = [self._echo * (s.index in news.keys() - self._sums) + s.text for s in samples]
        for index, output in news.items():
            self._sums[index] = self._sums.get(index, 0) + sum(output.token_logprobs or ())
            self._reasons[index] = output.finish_reason
        values: dict[str, list[Any]] = {
            "text_output": texts,
            "finish_reason": [str(self._reasons.get(i)) for i in range(count)],
            "cumulative_logprob": [self._sums.get(i, 0) for i in range(count)],
            "logprobs": [_listed(s) if self._lists_logprobs else "null" for s in samples],
            "num_input_tokens": [outputs[0].num_input_tokens],
            "num_output_tokens": [len(sample.token_ids) for sample in samples],
        }
        arrays = to_arrays(values, requested & {"text_output", *self._wanted}, VLLM_OUTPUTS)
        return {name: array[0] for name, array in arrays.items()}


def _listed(sample: Output) -> str:
    keys = ("logprob", "rank", "decoded_token")
    return dump_entries(
        {token: {key: score[key] for key in keys} for token, score in entry.items()}
        for entry in sample.logprobs or ()
    )


def _read_sampling(given: Mapping[str, Any]) -> dict[str, Any]:
    sampling: dict[str, Any] = _DEFAULTS | {k: v for k, v in given.items() if v is not None}
    if given.get("max_tokens", 0) is None:  # to vLLM, no limit
        sampling |= {"max_tokens": None, "fill_context": True}
    if isinstance(sampling.get("logprobs"), bool):  # as Triton's OpenAI frontend has sent it
        sampling["logprobs"] = int(sampling["logprobs"])
    for key, neutral in (_NEUTRAL | {"best_of": _spelled(sampling.get("n", 1))}).items():
        if _spelled(value := sampling.pop(key, neutral)) != neutral:
            raise InvalidArgumentError(
                f"{key} is implemented only as {neutral:.20}, not {shown(value)}"
            )
    for name in ("guided_decoding", "structured_outputs"):
        for key, value in _read_guide(name, sampling.pop(name, None) or {}):
            if key in sampling:
                raise InvalidArgumentError(f"{key} is given twice")
            sampling[key] = value
    return sampling


def _spelled(value: object) -> str:
    """Alike for 1, 1.0 and "1", since clients often quote their numbers."""
    return str(value).lower().removesuffix(".0")


def _read_guide(name: str, guide: object) -> Iterator[tuple[str, Any]]:
    """Clients send all the fields of vLLM's dataclass, most of them null or false."""
    fields = guide if isinstance(guide, dict) else parse_object(str(guide), name)
    for key, value in fields.items():
        if key in _GUIDES and value is not None:
            yield _GUIDES[key], value
        elif key == "json_object" and value:
            yield "json_schema", {"type": "object"}
        elif (value or (key, value) == ("whitespace_pattern", "")) and (
            key.removeprefix("_") not in _GUIDE_BACKEND
        ):
            raise InvalidArgumentError(f"{shown(key)} in {name} is not implemented")


def _interleave(text: str, images: list[bytes], placeholder: str | None) -> list[Chunk]:
    if placeholder is None:
        raise InvalidArgumentError("this model takes no images")
    first, *rest = text.split(placeholder)
    if len(rest) != len(images):
        raise InvalidArgumentError(
            f"text_input has {len(rest)} of {placeholder}, and image has {len(images)} elements"
        )
    chunks = [Chunk(first)]
    for image, after in zip(images, rest, strict=True):
        chunks += [Chunk(image, "image/*;base64"), Chunk(after)]
    return chunks
