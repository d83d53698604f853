"""Readers for the values of sampling keys. Each takes the key's name, for its error."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, StrictBool, StrictStr

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import parse_json
from loraplex.runtime.validation import ListOf, Rule

Reader = Callable[[str, Any], Any]

_MAX_STRINGS, _MAX_STRING_LENGTH = 256, 1024
_MAX_STOP_IDS, _MAX_BIASES = 1024, 2**16
_MAX_LISTED_TOKENS, MAX_SEQUENCE_TOKENS = 2**18, 128
_MAX_GRAMMAR, _MAX_CHOICES = 256 * 1024, 10_000
# As good as infinite, and small enough that penalties and the temperature cannot overflow it.
_LARGEST_BIAS = 1e20


class TokenIds(tuple[int, ...]):
    """With an array that all the requests which use these ids share."""

    @cached_property
    def array(self) -> np.ndarray:
        return np.array(self, np.int64)


class _Endings:
    """Finds the listed token sequences that one more token would complete."""

    def __init__(self, biases: Iterable[tuple[Sequence[int], float]]) -> None:
        self._by_start: dict[tuple[int, ...], Any] = {}
        for sequence, bias in biases:
            self._by_start.setdefault(tuple(sequence[:-1]), {})[sequence[-1]] = bias
        self._lengths = sorted({len(start) for start in self._by_start})

    def after(self, last: tuple[int, ...]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each length, the tokens that would complete a sequence, and their biases."""
        starts = (last[len(last) - length :] for length in self._lengths if length <= len(last))
        return [self._arrays(start) for start in starts if start in self._by_start]

    def _arrays(self, start: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(found := self._by_start[start], dict):
            self._by_start[start] = np.array([*found]), np.array([*found.values()], np.float32)
        return self._by_start[start]


class BadWords(tuple[tuple[int, ...], ...]):
    @cached_property
    def endings(self) -> _Endings:
        return _Endings((sequence, 0.0) for sequence in self)


class SequenceBiases(tuple[tuple[tuple[int, ...], float], ...]):
    @cached_property
    def endings(self) -> _Endings:
        return _Endings(self)


def to_number(value: Any) -> int | float | None:
    """Numbers may come as text. A whole one becomes an int, and anything else becomes None."""
    if isinstance(value, str):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return to_number(kind(value))
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    return value if isinstance(value, int) and not isinstance(value, bool) else None


@cache
def integer(low: int, high: int = 2**31 - 1) -> Rule:
    number = Annotated[int, Field(ge=low, le=high), BeforeValidator(to_number)]
    return Rule(number, f"a whole number from {low} to {high}")


@cache
def real(low: float, high: float, *, above: bool = False) -> Rule:
    bounds = Field(gt=low, le=high) if above else Field(ge=low, le=high)
    span = f"above {low} and at most {high}" if above else f"from {low} to {high}"
    return Rule(Annotated[float, bounds, BeforeValidator(to_number)], f"a number {span}")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_ShortText = Annotated[StrictStr, Field(min_length=1, max_length=_MAX_STRING_LENGTH)]
_WORDS = {"true": True, "1": True, "false": False, "0": False}
boolean = Rule(
    Annotated[StrictBool, BeforeValidator(lambda x: _WORDS.get(str(x).lower()))], "true or false"
)
salt = Rule(
    Annotated[StrictStr, Field(max_length=1024)],
    "a string of up to 1024 characters",
    shows_value=False,
)
strings = Rule(
    Annotated[
        tuple[_ShortText, ...],
        Field(max_length=_MAX_STRINGS),
        BeforeValidator(_as_list),
    ],
    f"a string of 1 to {_MAX_STRING_LENGTH} characters, or a list of up to {_MAX_STRINGS} of them",
)
grammar_text = Rule(
    Annotated[StrictStr, Field(min_length=1, max_length=_MAX_GRAMMAR)],
    f"text of 1 to {_MAX_GRAMMAR} characters",
    shows_value=False,
)
_SEQUENCES = Rule(list[Any], "a list of lists of ids")
_SEQUENCE = Rule(
    Annotated[list[Any], Field(min_length=1, max_length=MAX_SEQUENCE_TOKENS)],
    f"a list of 1 to {MAX_SEQUENCE_TOKENS} token ids",
)
_BIASED_SEQUENCES = Rule(ListOf[tuple[Any, Any]], "a list of [[token ids], bias]")
_DECAY = Rule(tuple[Any, Any], "[start, factor] or []")
_BIAS_MAP = Rule(Mapping[Any, Any], "a map of token ids to numbers")
_CHOICES = Rule(
    Annotated[list[Any], Field(min_length=1, max_length=_MAX_CHOICES)],
    f"a list of 1 to {_MAX_CHOICES} strings",
    shows_value=False,
)


def only(off: Any) -> Reader:
    """For a feature that is not implemented: it takes the value that turns it off, or false."""

    def read(key: str, value: Any) -> Any:
        spelled = str(value).lower().removesuffix(".0")
        if spelled not in (str(off).lower(), "false", "[]"):
            raise InvalidArgumentError(
                f"{key} is implemented only as {json.dumps(off)}, not {shown(value)}"
            )
        return off

    return read


def token_texts(key: str, value: Any) -> tuple[str, ...]:
    # Tokens such as [TOOL_CALLS] also start with a bracket.
    is_json = isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value)
    return strings(key, parse_json(value, key) if is_json else value)


def few_token_ids(key: str, value: Any) -> TokenIds:
    return token_ids(key, value, _MAX_STOP_IDS)


def token_ids(key: str, value: Any, limit: int = _MAX_LISTED_TOKENS) -> TokenIds:
    value = _structure(key, value)
    ids = _as_list(value)
    _check_count(key, len(ids), limit)
    read, label = integer(0), f"each of {key}"
    return TokenIds(read(label, token) for token in ids)


def bad_words(key: str, value: Any) -> BadWords:
    return BadWords(_sequences(key, _SEQUENCES(key, _structure(key, value))))


def sequence_biases(key: str, value: Any) -> SequenceBiases:
    pairs = _BIASED_SEQUENCES(key, _structure(key, value))
    sequences, biases = _sequences(key, [ids for ids, _ in pairs]), []
    for _, bias in pairs:
        if (number := to_number(bias)) is None or number != number:
            raise InvalidArgumentError(f"each bias of {key} must be a number, not {shown(bias)}")
        biases.append(float(min(max(number, -_LARGEST_BIAS), _LARGEST_BIAS)))
    return SequenceBiases(zip(sequences, biases, strict=True))


def decay(key: str, value: Any) -> tuple[int, float] | tuple[()]:
    if (pair := _structure(key, value)) in ([], ()):
        return ()
    pair = _DECAY(key, pair)
    return (
        integer(-(2**31))(f"the start of {key}", pair[0]),
        real(0, 10**6, above=True)(f"the factor of {key}", pair[1]),
    )


def logit_bias(key: str, value: Any) -> dict[int, float]:
    value = _BIAS_MAP(key, _structure(key, value))
    _check_count(key, len(value), _MAX_BIASES)
    return {
        integer(0)(f"each key of {key}", token): real(-100, 100)(f"each value of {key}", bias)
        for token, bias in value.items()
    }


def schema(key: str, value: Any) -> str:
    value = parse_json(grammar_text(key, value), key) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise InvalidArgumentError(f"{key} must be a JSON object, not {shown(value)}")
    try:
        return grammar_text(key, json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{key} is not JSON: {error}") from None


def choices(key: str, value: Any) -> tuple[str, ...]:
    texts = _CHOICES(key, _structure(key, value))
    grammar_text(f"all of {key}", "".join(grammar_text(f"each of {key}", x) for x in texts))
    return tuple(texts)


def _structure(key: str, value: Any) -> Any:
    """A request parameter is a scalar, so a list or a map arrives there as JSON text."""
    return parse_json(value, key) if isinstance(value, str) else value


def _sequences(key: str, given: Sequence[Any]) -> list[tuple[int, ...]]:
    sequences = [_SEQUENCE(f"each sequence of {key}", sequence) for sequence in given]
    _check_count(key, sum(map(len, sequences)), _MAX_BIASES)
    read, label = integer(0), f"each token id of {key}"
    return [tuple(read(label, token) for token in sequence) for sequence in sequences]


def _check_count(key: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidArgumentError(f"{key} has {count} tokens, and the limit is {limit}")
