"""Finds tool calls in an answer as it streams, and makes the schema that forces one.

Hermes and Qwen write <tool_call>{"name": ..., "arguments": {...}}</tool_call> anywhere. Llama 3
answers with nothing but {"name": ..., "parameters": {...}}, as does any model that is forced to.
"""

import json
import secrets
from collections.abc import Container, Mapping
from typing import Any

_OPEN, _CLOSE, _PYTHON = "<tool_call>", "</tool_call>", "<|python_tag|>"
# A tokenizer may have these as special tokens, which the engine must then leave in the text.
MARKERS = (_OPEN, _CLOSE, _PYTHON)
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


class CallReader:
    """One answer's. What turns out to be no call of a known tool is given back as content.

    The engine checks a `strict` tool's arguments only if they come straight after its name. A call
    of such a tool in any other shape is therefore content too.
    """

    def __init__(
        self, names: Container[str], max_calls: int | None, strict: Container[str] = ()
    ) -> None:
        self.num_calls = 0
        self._names, self._max_calls, self._strict = names, max_calls, strict
        self._held: list[str] = []  # content, unless it turns out to belong to a call
        self._word = ""  # the end of what is held, which may be the start of a marker
        self._object: _Object | None = None
        self._is_call = self._has_spoken = self._follows_python_tag = False
        self._content: list[str] = []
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
        if last and not (self.num_calls and _CLOSE.startswith("".join(self._held).strip())):
            self._give_back()
        news, self._content, self._deltas = ("".join(self._content), self._deltas), [], []
        return news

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
        heads = (f'"name":{json.dumps(name, ensure_ascii=False)},"{key}":{{' for key in _ARGUMENTS)
        return _unspaced("".join(self._held)).endswith(tuple(map(_unspaced, heads)))

    def _begin(self, name: str) -> None:
        self._held, self._is_call = [], True
        self.num_calls += 1
        function = {"name": name, "arguments": ""}
        self._send(
            {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        )

    def _send_arguments(self) -> None:
        if self._is_call and self._object and self._object.arguments:
            self._send({"function": {"arguments": "".join(self._object.arguments)}})
            self._object.arguments = []

    def _send(self, delta: dict[str, Any]) -> None:
        if self._max_calls is None or self.num_calls <= self._max_calls:
            self._deltas.append({"index": self.num_calls - 1, **delta})

    def _give_back(self) -> None:
        self._has_spoken |= bool(self._held)
        self._content += self._held
        self._held, self._word, self._follows_python_tag = [], "", False


def _unspaced(text: str) -> bytes:
    return b"".join(text.encode(errors="replace").split())
