"""Rules for settings, which take sizes, counts and lists as people type them."""

import json
import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictStr

from loraplex.runtime.validation import Rule

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {unit: 1024**power for power, p in enumerate("kmgt", 1) for unit in (p, p + "ib")}
# A setting may come as text or as a number. Going through text keeps True from counting as 1.
_AS_TEXT = BeforeValidator(str)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def _to_bytes(value: Any) -> int | None:
    """Not pydantic's ByteSize, to which 1G is 10**9. In Docker's and Java's flags it is 2**30."""
    match = re.fullmatch(r"\s*(\d{1,30}(?:\.\d+)?)\s*([a-z]*)\s*", str(value).lower())
    return int(float(match[1]) * _UNITS[match[2]]) if match and match[2] in _UNITS else None


def _to_list(value: Any) -> Any:
    """config.pbtxt gives a JSON list, or a single value."""
    if isinstance(value, str):
        return json.loads(value) if value.lstrip().startswith("[") else [value]
    return value if isinstance(value, list | tuple) else None


def _list_of(pattern: str) -> Any:
    # Not pydantic's own patterns, which refuse the bytes of a path that is not UTF-8.
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(text)
        return text

    item = Annotated[StrictStr, AfterValidator(check)]
    return Annotated[tuple[item, ...], BeforeValidator(_to_list)]


def one_of(*choices: str) -> Rule:
    return Rule(Annotated[Literal[choices], _AS_TEXT], f"one of {', '.join(choices)}")


FLAG = Rule(bool, "true or false")
SIZE = Rule(
    Annotated[int, Field(ge=1), BeforeValidator(_to_bytes)], "a size such as 512MiB or 20GiB"
)
COUNT = Rule(Annotated[int, Field(gt=0), _AS_TEXT], "a whole number above 0")
SECONDS = Rule(
    Annotated[float, Field(gt=0, allow_inf_nan=False), _AS_TEXT], "a number of seconds above 0"
)
SHARE = Rule(Annotated[float, Field(gt=0, le=1), _AS_TEXT], "a fraction above 0, up to 1")
PATH = Rule(
    Annotated[
        StrictStr, BeforeValidator(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x)
    ],
    "a string",
)
NAMES = Rule(_list_of(".+"), "a list of strings")
ALIASES = Rule(_list_of("[^=]+=.*"), "NAME=PATH_OR_HUB_ID, or a list of such strings")
WEIGHTS = Rule(
    _list_of(r".*=(?=[0.]*[1-9])[0-9]{1,6}(\.[0-9]{1,6})?"), "PATTERN=WEIGHT, with a weight above 0"
)
SHORTCUTS = Rule(_list_of("joined-lora|run-ahead"), "joined-lora or run-ahead, or a list of them")
