"""Finds calls that are JSON objects, and streams their arguments.

Hermes and Qwen write <tool_call>{"name": ..., "arguments": {...}}</tool_call> anywhere. Llama 3
answers with nothing but {"name": ..., "parameters": {...}}, as does any model that is forced to.
"""

import json
import secrets
import string
from typing import Any

from loraplex_client.gateway.answers.events import Event, Toolset, joined

_OPEN, _CLOSE, _PYTHON = "<tool_call>", "</tool_call>", "<|python_tag|>"
MARKERS = (_OPEN, _CLOSE, _PYTHON)
_ARGUMENTS = ("arguments", "parameters")


class _Object:
    """Reads a JSON object a character at a time, for its name and the text of its arguments."""

    def __init__(self, *, tagged: bool) -> None:
        self._tagged = tagged
        self.name: Any = None
        self.arguments: list[str] = []  # not yet taken
        self.has_arguments = self.has_others = self.is_done = self.is_broken = False
        self._depth, self._quoted, self._escaped = 0, False, False
        self._key: Any = None
        self._member: list[str] = []

    @property
    def has_call_shape(self) -> bool:
        """Without tags it may be an ordinary answer in JSON, so more is asked of it."""
        if self._tagged:
            return self.has_arguments or (self.is_done and not self.has_others)
        return self.has_arguments and not self.has_others

    def add(self, char: str) -> None:
        if self._quoted:
            self._quoted = self._escaped or char != '"'
            self._escaped = not self._escaped and char == "\\"
        elif not self._depth:
            self._depth, self.is_broken = char == "{", char != "{" and not char.isspace()
            return
        elif self._depth == 1 and char in ":,}":
            self._end_part(char)
            return
        elif self._depth == 1 and char.isspace():
            return
        else:
            self._quoted = char == '"'
            self._depth += (char in "{[") - (char in "}]")
        if self._key in _ARGUMENTS and self._depth + (char in "}]") > 1 and not self._member:
            self.arguments.append(char)
            self.has_arguments = True
        else:
            self._member.append(char)

    def _end_part(self, mark: str) -> None:
        try:
            value = json.loads("".join(self._member) or "null")
        except (ValueError, RecursionError):
            self.is_broken = True
            return
        if mark != ":" and self._key == "name":
            self.name = value
        elif mark != ":" and self._key in _ARGUMENTS and isinstance(value, str):
            self.arguments, self.has_arguments = [value], True  # some models quote them
        elif mark == ":" and value not in ("name", "type", *_ARGUMENTS):
            self.has_others = True
        self._key, self._member, self.is_done = value if mark == ":" else None, [], mark == "}"


class JsonCallReader:
    """One answer's. What turns out to be no call of a known tool is given back as content.

    The engine checks a `strict` tool's arguments only if they come straight after its name. A call
    of such a tool in any other shape is therefore content too.
    """

    def __init__(self, tools: Toolset, *, has_short_ids: bool = False) -> None:
        self.num_calls = 0
        self._names, self._max_calls, self._strict = tools.schemas, tools.max_calls, tools.strict
        self._has_short_ids = has_short_ids
        self._held: list[str] = []  # content, unless it turns out to belong to a call
        self._word = ""  # the end of what is held, which may be the start of a marker
        self._object: _Object | None = None
        self._is_call = self._has_spoken = self._follows_python_tag = False
        self._events: list[Event] = []

    @property
    def has_whole_calls(self) -> bool:
        return self.num_calls > 0 and not self._is_call

    def add(self, text: str) -> None:
        for char in text:
            if self._object:
                self._read_inside(self._object, char)
            else:
                self._read_outside(char)

    def add_call(self, name: str, arguments: str) -> None:
        """One that was found in another format."""
        self._send_arguments()
        if "".join(self._held).strip():
            self._give_back()
        self._begin(name)
        self._send(Event("arguments", arguments))
        self._object, self._is_call, self._word = None, False, ""

    def take(self, *, last: bool) -> list[Event]:
        self._send_arguments()
        if last and not (self.num_calls and _CLOSE.startswith("".join(self._held).strip())):
            self._give_back()
        events, self._events = self._events, []
        return joined(events)

    def _read_outside(self, char: str) -> None:
        if char == "<" and self._word:
            self._give_back()
        self._held.append(char)
        if not self._word and char.isspace():
            return
        word, self._word = self._word + char, ""
        if word == _OPEN or (word == "{" and (self._follows_python_tag or not self._has_spoken)):
            self._object = _Object(tagged=word == _OPEN)
            self._object.add("{" if word == "{" else " ")
        elif word == _PYTHON:
            self._follows_python_tag = True
        elif self.num_calls and word in (_CLOSE, ";"):
            self._held = []
        elif word[0] == "<" and any(mark.startswith(word) for mark in MARKERS):
            self._word = word
        else:
            self._give_back()

    def _read_inside(self, found: _Object, char: str) -> None:
        found.add(char)
        if not self._is_call:
            self._held.append(char)
            is_tool = isinstance(found.name, str) and found.name in self._names
            has_shape = is_tool and found.has_call_shape
            if has_shape and (found.name not in self._strict or self._is_checked(found.name)):
                self._begin(found.name)
            elif (
                has_shape or found.is_done or found.is_broken or not (is_tool or found.name is None)
            ):
                self._object = None
                # What broke it may be the start of the next marker.
                again = self._held.pop() if char == "<" else ""
                self._give_back()
                if again:
                    self._read_outside(again)
        if self._is_call and (found.is_done or found.is_broken):
            found.arguments += [] if found.has_arguments else ["{}"]
            self._send_arguments()
            self._object, self._is_call = None, False

    def _is_checked(self, name: str) -> bool:
        """Whether what is held ends as the engine expects the start of a strict call to."""
        return _unspaced("".join(self._held)).endswith(_strict_heads(name))

    def _begin(self, name: str) -> None:
        self._held, self._is_call = [], True
        self.num_calls += 1
        call_id = f"call_{secrets.token_hex(12)}"
        if self._has_short_ids:  # Mistral's templates refuse any other
            call_id = "".join(secrets.choice(string.ascii_letters) for _ in range(9))
        self._send(Event("call", name, call_id))

    def _send_arguments(self) -> None:
        if self._is_call and self._object and self._object.arguments:
            self._send(Event("arguments", "".join(self._object.arguments)))
            self._object.arguments = []

    def _send(self, event: Event) -> None:
        if self._max_calls is None or self.num_calls <= self._max_calls:
            self._events.append(event)

    def _give_back(self) -> None:
        self._has_spoken |= bool(self._held)
        self._events.append(Event("text", "".join(self._held)))
        self._held, self._word, self._follows_python_tag = [], "", False


def has_strict_head(text: str, name: str) -> bool:
    return any(head in _unspaced(text) for head in _strict_heads(name))


def _strict_heads(name: str) -> tuple[bytes, ...]:
    quoted = json.dumps(name, ensure_ascii=False)
    return tuple(_unspaced(f'"name":{quoted},"{key}":{{') for key in _ARGUMENTS)


def _unspaced(text: str) -> bytes:
    return b"".join(text.encode(errors="replace").split())
