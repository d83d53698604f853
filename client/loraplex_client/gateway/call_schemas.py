"""The schema that forces a tool call."""

from collections.abc import Mapping
from typing import Any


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
