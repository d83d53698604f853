"""The sampling keys of a request: their defaults, their ranges, and reading them from JSON."""

import difflib
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from loraplex.errors import InvalidArgumentError, shown
from loraplex.parsing import parse_json, require_utf8

DEFAULT_MAX_TOKENS = 256
_MAX_STOP_STRINGS, _MAX_STOP_LENGTH = 256, 1024
_MAX_STOP_IDS, _MAX_BIASES = 1024, 2**16
_GUIDES = ("json_schema", "regex", "choice")
_MAX_GRAMMAR, _MAX_CHOICES = 256 * 1024, 10_000


@dataclass(frozen=True)
class SamplingParams:
    """The defaults are OpenAI's."""

    max_tokens: int | None = None
    fill_context: bool = False  # then an unset max_tokens is all that there is room for
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    timeout_s: float | None = None
    cache_salt: str = ""
    json_schema: str | None = None
    regex: str | None = None
    choice: tuple[str, ...] = ()
    skip_special_tokens: bool = True
    keep_special_tokens: tuple[str, ...] = ()  # exceptions to that

    @cached_property
    def bias_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([*self.logit_bias]), np.array([*self.logit_bias.values()], np.float32)

    @property
    def is_guided(self) -> bool:
        return any(getattr(self, key) for key in _GUIDES)


def parse_sampling(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values for SamplingParams. Null is unset, and numbers and booleans may be strings."""
    for key in given:
        if key not in _READERS:
            near = difflib.get_close_matches(str(key)[:40], [*_READERS, "adapter_id"], 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The keys are {', '.join(_READERS)}"
            raise InvalidArgumentError(f"unknown sampling key {shown(key)}. {hint}")
    if sum(given.get(key) is not None for key in _GUIDES) > 1:
        raise InvalidArgumentError(f"give at most one of {', '.join(_GUIDES)}")
    return {key: _READERS[key](key, value) for key, value in given.items() if value is not None}


def model_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """What generation_config.json says of the sampling keys."""
    keys = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    given = {key: generation_config.get(key) for key in keys}
    given["stop"] = generation_config.get("stop_strings")
    if generation_config.get("do_sample") is False:
        given["temperature"] = 0
    try:
        return parse_sampling(given)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"generation_config.json: {error}") from None


def _to_number(value: Any) -> int | float | None:
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _integer(low: int, high: int = 2**31 - 1) -> Callable[[str, Any], int]:
    def read(key: str, value: Any) -> int:
        number = _to_number(value)
        if number is None or not low <= number <= high or number != int(number):
            raise InvalidArgumentError(
                f"{key} must be a whole number from {low} to {high}, not {shown(value)}"
            )
        return int(number)

    return read


def _real(low: float, high: float, *, above: bool = False) -> Callable[[str, Any], float]:
    least = math.nextafter(low, high) if above else low

    def read(key: str, value: Any) -> float:
        number = _to_number(value)
        if number is None or not least <= number <= high:
            span = f"above {low} and at most {high}" if above else f"from {low} to {high}"
            raise InvalidArgumentError(f"{key} must be a number {span}, not {shown(value)}")
        return float(number)

    return read


def _boolean(key: str, value: Any) -> bool:
    word = str(value).lower()
    if word not in ("true", "false", "1", "0"):
        raise InvalidArgumentError(f"{key} must be true or false, not {shown(value)}")
    return word in ("true", "1")


def _salt(key: str, value: Any) -> str:
    if not isinstance(value, str) or len(value) > 1024:
        raise InvalidArgumentError(f"{key} must be a string of up to 1024 characters")
    return value


def _strings(key: str, value: Any) -> tuple[str, ...]:
    strings = value if isinstance(value, list | tuple) else [value]
    if len(strings) > _MAX_STOP_STRINGS or not all(
        isinstance(string, str) and 0 < len(string) <= _MAX_STOP_LENGTH for string in strings
    ):
        raise InvalidArgumentError(
            f"{key} must be a string of 1 to {_MAX_STOP_LENGTH} characters, or a list of up to "
            f"{_MAX_STOP_STRINGS} of them, not {shown(value)}"
        )
    return tuple(require_utf8(string, key) for string in strings)


def _token_texts(key: str, value: Any) -> tuple[str, ...]:
    # Tokens such as [TOOL_CALLS] also start with a bracket.
    is_json = isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value)
    return _strings(key, parse_json(value, key) if is_json else value)


def _check_count(key: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidArgumentError(f"{key} has {count} tokens, and the limit is {limit}")


def _token_ids(key: str, value: Any) -> tuple[int, ...]:
    # A request parameter is a scalar, so a list or a map arrives there as JSON text.
    value = parse_json(value, key) if isinstance(value, str) else value
    ids = value if isinstance(value, list | tuple) else [value]
    _check_count(key, len(ids), _MAX_STOP_IDS)
    return tuple(_integer(0)(f"each of {key}", token) for token in ids)


def _logit_bias(key: str, value: Any) -> dict[int, float]:
    value = parse_json(value, key) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise InvalidArgumentError(f"{key} must map token ids to numbers, not {shown(value)}")
    _check_count(key, len(value), _MAX_BIASES)
    return {
        _integer(0)(f"each key of {key}", token): _real(-100, 100)(f"each value of {key}", bias)
        for token, bias in value.items()
    }


def _grammar_text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= _MAX_GRAMMAR:
        raise InvalidArgumentError(f"{key} must be text of 1 to {_MAX_GRAMMAR} characters")
    return require_utf8(value, key)


def _schema(key: str, value: Any) -> str:
    value = parse_json(_grammar_text(key, value), key) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise InvalidArgumentError(f"{key} must be a JSON object, not {shown(value)}")
    try:
        return _grammar_text(key, json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{key} is not JSON: {error}") from None


def _choices(key: str, value: Any) -> tuple[str, ...]:
    texts = parse_json(value, key) if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not 0 < len(texts) <= _MAX_CHOICES:
        raise InvalidArgumentError(f"{key} must be a list of 1 to {_MAX_CHOICES} strings")
    _grammar_text(f"all of {key}", "".join(_grammar_text(f"each of {key}", x) for x in texts))
    return tuple(texts)


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "max_tokens": _integer(1),
    "fill_context": _boolean,
    "min_tokens": _integer(0),
    "temperature": _real(0, 100),
    "top_p": _real(0, 1, above=True),
    "top_k": _integer(-1),  # 0 and -1 both turn it off, as in transformers and vLLM
    "min_p": _real(0, 1),
    "seed": _integer(-(2**63), 2**64 - 1),
    "n": _integer(1, 128),
    "repetition_penalty": _real(0.01, 100),
    "presence_penalty": _real(-2, 2),
    "frequency_penalty": _real(-2, 2),
    "logit_bias": _logit_bias,
    "stop": _strings,
    "stop_token_ids": _token_ids,
    "ignore_eos": _boolean,
    "skip_special_tokens": _boolean,
    "keep_special_tokens": _token_texts,
    "logprobs": _integer(0, 100),
    "prompt_logprobs": _integer(0, 100),
    "cache_salt": _salt,
    "json_schema": _schema,
    "regex": _grammar_text,
    "choice": _choices,
    "timeout_s": _real(0, 7 * 24 * 3600, above=True),
}
