"""Reads JSON that people wrote, with errors that say where it came from."""

import json
from pathlib import Path
from typing import Any

from loraplex.errors import InvalidArgumentError

MAX_DEPTH = 100


def parse_json(source: str | bytes, what: str) -> Any:
    """Bytes may be UTF-8, -16 or -32, with a byte-order mark or without, as editors save them."""
    too_deep = InvalidArgumentError(f"{what} is nested too deeply: the limit is {MAX_DEPTH}")
    try:
        level = [value := json.loads(source)]
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidArgumentError(f"{what} is not valid JSON: {error}") from None
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [x for x in level if isinstance(x, dict | list)]):
            return value
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
    raise too_deep


def parse_object(source: str | bytes, what: str) -> dict[str, Any]:
    value = parse_json(source, what)
    if not isinstance(value, dict):
        raise InvalidArgumentError(f"{what} must be a JSON object")
    return value


def read_object(path: Path) -> dict[str, Any]:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path.name}: {error.strerror}") from None
    return parse_object(source, path.name)


def require_utf8(text: str, what: str) -> str:
    """JSON can spell half of a surrogate pair, which is no character."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{what} is not valid UTF-8: {error.reason}") from None
    return text
