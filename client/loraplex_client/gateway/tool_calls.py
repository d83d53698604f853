"""Finds tool calls in an answer as it streams, and makes the schema that forces one.

Hermes and Qwen write <tool_call>{"name": ..., "arguments": {...}}</tool_call> anywhere. Llama 3
answers with nothing but {"name": ..., "parameters": {...}}, as does any model that is forced to.
"""

import json
import secrets
from collections.abc import Container, Mapping
from typing import Any

_OPEN, _CLOSE, _PYTHON = "<tool_call>", "</tool_call>", "<|python_tag|>"
_ARGUMENTS = ("arguments", "parameters")


def call_schema(
    functions: Mapping[str, Mapping[str, Any]], answer: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Of one call to any of those functions, or else of an `answer` with that schema."""
    calls: list[dict[str, Any]] = []
    definitions = {}
    if answer is not None:
        definitions["answer"] = _moved(answer, "#/$defs/answer")
        calls.append({"$ref": "#/$defs/answer"})
    for index, (name, function) in enumerate(functions.items()):
        schema = function.get("parameters") or {"properties": {}}
        # Left open, a small model goes on inventing arguments.
        closed = {"additionalProperties": False} if _lists_all(schema) else {}
        place = f"#/$defs/{index}"
        definitions[str(index)] = _moved({"type": "object", **closed, **schema}, place)
        members = {"name": {"const": name}, "arguments": {"$ref": place}}
        calls.append(
            {
                "type": "object",
                "properties": members,
                "required": [*members],
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls, "$defs": definitions}


def _lists_all(schema: Mapping[str, Any]) -> bool:
    """Whether its `properties` are all that it speaks of."""
    properties, required = schema.get("properties"), schema.get("required")
    return (
        isinstance(properties, dict)
        and schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref"))
        and (not isinstance(required, list) or all(str(name) in properties for name in required))
    )


def _moved(schema: Mapping[str, Any], place: str) -> Any:
    """An `$id` would make its references start from itself again."""
    return _rebased({key: value for key, value in schema.items() if key != "$id"}, place)


def _rebased(schema: Any, place: str) -> Any:
    if isinstance(schema, list):
        return [_rebased(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebased(value, place) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference[:2] in ("#", "#/"):
        moved["$ref"] = place + reference[1:]
    return moved


class _Object:
    """Reads a JSON object a character at a time, for its name and the text of its arguments."""

    def __init__(self, *, tagged: bool) -> None:
        self._tagged = tagged
        self.name: Any = None
        self.arguments = ""  # not yet taken
        self.has_arguments = self.has_others = self.is_done = self.is_broken = False
        self._depth, self._quoted, self._escaped = 0, False, False
        self._key: Any = None
        self._member = ""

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
            self.arguments, self.has_arguments = self.arguments + char, True
        else:
            self._member += char

    def _end_part(self, mark: str) -> None:
        try:
            value = json.loads(self._member or "null")
        except (ValueError, RecursionError):
            self.is_broken = True
            return
        if mark != ":" and self._key == "name":
            self.name = value
        elif mark != ":" and self._key in _ARGUMENTS and isinstance(value, str):
            self.arguments, self.has_arguments = value, True  # some models quote them
        elif mark == ":" and value not in ("name", "type", *_ARGUMENTS):
            self.has_others = True
        self._key, self._member, self.is_done = value if mark == ":" else None, "", mark == "}"


class CallReader:
    """One answer's. What turns out to be no call of a known tool is given back as content."""

    def __init__(self, names: Container[str], max_calls: int | None) -> None:
        self.num_calls = 0
        self._names, self._max_calls = names, max_calls
        self._held = ""  # content, unless it turns out to belong to a call
        self._object: _Object | None = None
        self._is_call = self._has_spoken = False
        self._content = ""
        self._deltas: list[dict[str, Any]] = []

    @property
    def has_whole_calls(self) -> bool:
        return self.num_calls > 0 and not self._is_call

    def read(self, text: str, *, last: bool) -> tuple[str, list[dict[str, Any]]]:
        """The new content, and OpenAI's deltas of the calls."""
        for char in text:
            if self._object:
                self._read_inside(self._object, char)
            else:
                self._read_outside(char)
        self._send_arguments()
        if last and not (self.num_calls and _CLOSE.startswith(self._held.strip())):
            self._give_back()
        news, self._content, self._deltas = (self._content, self._deltas), "", []
        return news

    def _read_outside(self, char: str) -> None:
        self._held += char
        word = self._held.lstrip().removeprefix(_PYTHON)
        if word == _OPEN or (word == "{" and not self._has_spoken):
            self._object = _Object(tagged=word == _OPEN)
            self._object.add("{" if word == "{" else " ")
        elif self.num_calls and word in (_CLOSE, ";"):
            self._held = ""
        elif not any(mark.startswith(word) for mark in (_OPEN, _CLOSE, _PYTHON)):
            self._held, rest = (self._held[:-1], char) if char == "<" else (self._held, "")
            self._give_back()
            self._held = rest

    def _read_inside(self, found: _Object, char: str) -> None:
        found.add(char)
        if not self._is_call:
            self._held += char
            is_tool = isinstance(found.name, str) and found.name in self._names
            if is_tool and found.has_call_shape:
                self._begin(found.name)
            elif found.is_done or found.is_broken or (found.name is not None and not is_tool):
                self._object = None
                self._give_back()
        if self._is_call and (found.is_done or found.is_broken):
            found.arguments += "" if found.has_arguments else "{}"
            self._send_arguments()
            self._object, self._is_call = None, False

    def _begin(self, name: str) -> None:
        self._held, self._is_call = "", True
        self.num_calls += 1
        function = {"name": name, "arguments": ""}
        self._send(
            {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        )

    def _send_arguments(self) -> None:
        if self._is_call and self._object and self._object.arguments:
            self._send({"function": {"arguments": self._object.arguments}})
            self._object.arguments = ""

    def _send(self, delta: dict[str, Any]) -> None:
        if self._max_calls is None or self.num_calls <= self._max_calls:
            self._deltas.append({"index": self.num_calls - 1, **delta})

    def _give_back(self) -> None:
        self._has_spoken |= bool(self._held)
        self._content, self._held = self._content + self._held, ""
