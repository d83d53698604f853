"""Matches modules' names against the names and patterns in an adapter's config, as PEFT does."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any

import regex
from pydantic import AfterValidator, StrictStr

from loraplex.runtime.errors import InvalidArgumentError, shown

_PATTERN_SECONDS = 2
_PLAIN = re.compile(r"[\w.]+")


def _compiles(pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(pattern) from error


Pattern = Annotated[StrictStr, AfterValidator(_compiles)]


def matches(names: str | list[str] | None, module: str) -> bool:
    """A string is a pattern for the whole name. A list has names, or the ends of names."""
    if not names:
        return False
    if isinstance(names, str):
        return search("fullmatch", names, module) is not None
    return module in names or module.endswith(_endings(*names))


@lru_cache(64)
def _endings(*names: str) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names)


def look_up(patterns: Mapping[str, Any], module: str, default: Any) -> Any:
    """The first pattern that matches the end of the name wins."""
    for pattern, value in patterns.items():
        # Trainers list every module by its plain name, which needs no regex to rule out.
        if _PLAIN.fullmatch(pattern) and pattern.rpartition(".")[2] not in module:
            continue
        if search("match", rf"(.*\.)?({pattern})$", module):
            return value
    return default


def search(how: str, pattern: str, module: str) -> Any:
    """Uses `regex`, because `re` holds the GIL for as long as a bad pattern backtracks."""
    try:
        return getattr(regex, how)(pattern, module, timeout=_PATTERN_SECONDS, concurrent=True)
    except (TimeoutError, regex.error):
        raise InvalidArgumentError(
            f"the pattern {shown(pattern)} in its config takes too long to match. Simplify it"
        ) from None
