"""What every protocol's answer is made from."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, Literal, NamedTuple


class Event(NamedTuple):
    """A `call` has a tool's name as its text. The `arguments` after it are parts of its JSON."""

    kind: Literal["thinking", "text", "call", "arguments"]
    text: str
    call_id: str = ""


class Toolset(NamedTuple):
    """The tools whose calls are looked for."""

    schemas: Mapping[str, Any] = {}  # of each one's parameters, by name
    strict: frozenset[str] = frozenset()  # the engine holds their calls to their schemas
    max_calls: int | None = None
    is_held: bool = False  # a grammar makes the whole answer JSON, whatever the model's format


def joined(events: Iterable[Event]) -> list[Event]:
    """With each run of one kind as one event, and no empty one."""
    found: list[Event] = []
    for kind, run in groupby((event for event in events if event.text), lambda event: event.kind):
        own = list(run)
        found += own if kind == "call" else [Event(kind, "".join(x.text for x in own))]
    return found
