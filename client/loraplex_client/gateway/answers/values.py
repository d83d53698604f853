"""Reads the arguments of calls. Each function raises ValueError for text that does not fit."""

import ast
import contextlib
import json
import re
from typing import Any

_QUOTE = '<|"|>'
_GEMMA_KEY = re.compile(r'([^\s:,{}"<]+)')
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_JSON_WORDS = {"true": True, "false": False, "null": None}


def _not_finite(word: str) -> None:
    raise ValueError(word)


_DECODER = json.JSONDecoder(parse_constant=_not_finite, strict=False)


def skip(text: str, at: int, pattern: str = "") -> int:
    """Past any space and then the pattern."""
    if not (match := re.compile(rf"\s*(?:{pattern})").match(text, at)):
        raise ValueError(pattern)
    return match.end()


def read_json(text: str, at: int) -> tuple[Any, int]:
    return _DECODER.raw_decode(text, skip(text, at))


def typed(text: str, schema: Any, name: str) -> Any:
    """A value that is written with no quotes, so that only its schema tells 5 from "5"."""
    kinds = _kinds(_member(_member(schema, "properties"), name), schema, 8)
    if "string" in kinds and not ("null" in kinds and text in ("null", "None")):
        return text
    with contextlib.suppress(ValueError):
        value, end = read_json(text, 0)
        if not text[end:].strip():
            return value
    return _PYTHON_WORDS.get(text.strip(), text)


def read_gemma(text: str, at: int) -> tuple[Any, int]:
    """JSON, but for keys with no quotes, and strings between two of a special token."""
    at = skip(text, at)
    if text.startswith(_QUOTE, at):
        end = text.index(_QUOTE, at := at + len(_QUOTE))
        return text[at:end], end + len(_QUOTE)
    if not (closing := {"{": "}", "[": "]"}.get(text[at : at + 1])):
        return read_json(text, at)
    items: list[Any] = []
    while not text.startswith(closing, at := skip(text, at + 1)):
        key = None
        if closing == "}":
            bare = _GEMMA_KEY.match(text, at)
            key, at = (bare[0], bare.end()) if bare else read_gemma(text, at)
            at = skip(text, at, ":")
        value, at = read_gemma(text, at)
        items.append(value if key is None else (str(key), value))
        if text.startswith(closing, at := skip(text, at)):
            break
        at = skip(text, at, ",") - 1
    return (dict(items) if closing == "}" else items), at + 1


def read_python_calls(text: str) -> list[tuple[str, Any, bool]]:
    """Each call's name and arguments, and whether they came as one object. Nothing is run."""

    class Words(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node

    try:
        tree, calls = Words().visit(ast.parse(text.strip(), mode="eval")).body, []
        for call in tree.elts:
            named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
            given = [ast.literal_eval(value) for value in call.args]
            (arguments,) = [*given, named] if named or not given else given
            calls.append((ast.unparse(call.func), arguments, bool(call.args)))
    except (SyntaxError, AttributeError, TypeError, MemoryError):
        raise ValueError(text) from None
    return calls


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _kinds(schema: Any, root: Any, depth: int) -> set[str]:
    if not isinstance(schema, dict) or not depth:
        return set()
    own = schema.get("type")
    kinds = {str(kind) for kind in (own if isinstance(own, list) else [own])}
    choices = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    kinds |= {"string" for choice in choices if isinstance(choice, str)}
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for key in reference.split("/")[1:]:
            target = _member(target, key)
        kinds |= _kinds(target, root, depth // 2)
    for key in ("anyOf", "oneOf", "allOf"):
        for option in schema[key][:16] if isinstance(schema.get(key), list) else ():
            kinds |= _kinds(option, root, depth // 2)
    return kinds
