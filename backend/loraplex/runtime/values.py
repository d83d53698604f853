"""Sizes, counts and lists as people type them. A parser's ValueError says what it wanted."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable
from typing import Any

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {unit: 1024**power for power, p in enumerate("kmgt", 1) for unit in (p, p + "ib")}


def parse_size(value: Any) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", str(value).lower())
    if not match or match[2] not in _UNITS or float(match[1]) * _UNITS[match[2]] < 1:
        raise ValueError("a size such as 512MiB or 20GiB")
    return int(float(match[1]) * _UNITS[match[2]])


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def parse_count(value: Any) -> int:
    if not re.fullmatch(r"\s*0*[1-9][0-9]*\s*", str(value)):
        raise ValueError("a whole number above 0")
    return int(value)


def parse_seconds(value: Any) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(str(value)) < math.inf:
            return float(value)
    raise ValueError("a number of seconds above 0")


def parse_share(value: Any) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(str(value)) <= 1:
            return float(value)
    raise ValueError("a fraction above 0, up to 1")


def parse_path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a string")
    return os.fspath(value)


def parse_list(value: Any) -> tuple[str, ...]:
    """In config.pbtxt, a JSON list or a single value."""
    try:
        if isinstance(value, str):
            value = json.loads(value) if value.lstrip().startswith("[") else [value]
        if isinstance(value, list | tuple) and all(isinstance(x, str) and x for x in value):
            return tuple(value)
    except ValueError:
        pass
    raise ValueError("a list of strings")


def parse_aliases(value: Any) -> tuple[str, ...]:
    aliases = parse_list(value)
    if not all(re.fullmatch("[^=]+=.*", alias) for alias in aliases):
        raise ValueError("NAME=PATH_OR_HUB_ID")
    return aliases


def parse_weights(value: Any) -> tuple[str, ...]:
    weights = parse_list(value)
    numbers = [re.fullmatch(r".*=([0-9]{1,6}(\.[0-9]{1,6})?)", weight) for weight in weights]
    if not all(number and float(number[1]) for number in numbers):
        raise ValueError("PATTERN=WEIGHT, with a weight above 0")
    return weights


def one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if str(value) not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return parse
