"""Paths that are not ASCII.

Triton's stub starts Python with ASCII as the file system's encoding, whatever the locale.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loraplex.runtime.errors import InvalidArgumentError, shown


def to_path(text: str) -> Path:
    try:
        return Path(os.fsdecode(text.encode(errors="surrogateescape")))
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"the name {shown(text)} is not valid UTF-8") from None


def is_url(text: str) -> bool:
    return re.match(r"[a-z0-9]+://", text) is not None


def to_text(name: str | Path) -> str:
    return os.fsencode(name).decode(errors="replace")


@contextmanager
def ascii_alias(path: Path) -> Iterator[Path]:
    """For libraries that take a path as text, and so cannot use what `to_path` gives."""
    if str(path).isascii():
        yield path
        return
    descriptor = os.open(path, os.O_PATH)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
