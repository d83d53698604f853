"""Reads JSON that people wrote, with errors that say where it came from."""

import json
import re
from pathlib import Path
from typing import Any

from loraplex.runtime.errors import InvalidArgumentError

MAX_DEPTH = 100
# Enough of a file's start to tell a placeholder. No Git LFS pointer is longer.
PLACEHOLDER_BYTES = 1024
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/")
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)


def parse_json(source: str | bytes, what: str) -> Any:
    """Bytes may be UTF-8, -16 or -32, with a byte-order mark or without, as editors save them."""
    too_deep = InvalidArgumentError(f"{what} is nested too deeply: the limit is {MAX_DEPTH}")
    try:
        level = [value := json.loads(source)]
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        if isinstance(source, bytes):
            refuse_placeholder(source, what)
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


def refuse_placeholder(start: bytes, what: str) -> None:
    """Raises for what a clone or a download leaves in place of the file that was wanted."""
    if _LFS_POINTER.match(start):
        raise InvalidArgumentError(
            f"{what} is a Git LFS pointer, not the file itself. "
            "Install Git LFS, and run `git lfs pull` in its repository"
        )
    if _WEB_PAGE.match(start):
        raise InvalidArgumentError(
            f"{what} is a web page, not the file itself. Fetch it with `hf download`"
        )


def require_utf8(text: str, what: str) -> str:
    """JSON can spell half of a surrogate pair, which is no character."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{what} is not valid UTF-8: {error.reason}") from None
    return text
