"""Keeps work on large JSON off the event loop, which all callers share.

A thread alone would not do that, because Python's JSON code in C holds the GIL for a whole call.
So a large value is read and written in ways that return to the interpreter often.
"""

import asyncio
import json
import json.scanner
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from loraplex_client.errors import InvalidArgumentError

T = TypeVar("T")

SMALL_BYTES, _MEDIUM_BYTES = 64 * 2**10, 2 * 2**20
# The garbage collector walks all of these without letting go of the GIL.
MAX_CONTAINERS = 1_000_000
_SLICE_ITEMS = 64
# More threads would only compete with the loop for the GIL. With two, a long chat does not wait
# behind a reply that has a million scores.
_medium, _large = ThreadPoolExecutor(1, "medium"), ThreadPoolExecutor(1, "large")


async def run(num_bytes: int, work: Callable[..., T], *arguments: Any) -> T:
    """`num_bytes` is about how much JSON the work handles. Small work is done at once."""
    if num_bytes <= SMALL_BYTES:
        return work(*arguments)
    worker = _medium if num_bytes <= _MEDIUM_BYTES else _large
    return await asyncio.get_running_loop().run_in_executor(worker, work, *arguments)


def parse_request(data: bytes) -> Any:
    return json.loads(data, cls=None if len(data) <= SMALL_BYTES else _PythonDecoder)


def parse_reply(text: str) -> Any:
    """The engine's. Each call of the hook lets another thread run."""
    return json.loads(text, object_hook=lambda members: members)


def dump(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def dump_large(value: Any) -> bytes:
    """The same bytes as `dump`, for a value whose bulk is in long lists under string keys."""
    return b"".join(_slices(value))


def _slices(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict) and value:
        for index, (key, member) in enumerate(value.items()):
            yield b"%s%s:" % (b"," if index else b"{", dump(key))
            yield from _slices(member)
        yield b"}"
    elif isinstance(value, list) and len(value) == 1:  # a chunk's only choice
        yield from (b"[", *_slices(value[0]), b"]")
    elif isinstance(value, list) and value:
        for start in range(0, len(value), _SLICE_ITEMS):
            yield (b"," if start else b"[") + dump(value[start : start + _SLICE_ITEMS])[1:-1]
        yield b"]"
    else:
        yield dump(value)


class _PythonDecoder(json.JSONDecoder):
    """Reads strings in C, and the structure around them in Python."""

    parse_array: Callable[..., Any]
    parse_object: Callable[..., Any]

    def __init__(self) -> None:
        super().__init__()
        self._num_containers = 0
        self.parse_array = self._counted(self.parse_array)
        self.parse_object = self._counted(self.parse_object)
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _counted(self, parse: Callable[..., Any]) -> Callable[..., Any]:
        def count_and_parse(*arguments: Any) -> Any:
            self._num_containers += 1
            if self._num_containers > MAX_CONTAINERS:
                raise InvalidArgumentError(f"the body has over {MAX_CONTAINERS} lists and objects")
            return parse(*arguments)

        return count_and_parse
