"""Answers the `control` input, which asks about the server and changes nothing."""

from collections.abc import Mapping
from typing import Any

from loraplex.engine import Engine, Request
from loraplex.engine.chunks import pair_chunks
from loraplex.errors import InvalidArgumentError, shown

_PROMPTS = ("text", "messages", "chunks")
_KEYS = {"adapters": (), "info": (), "tokenize": (*_PROMPTS, "chunk_types", "tools", "adapter_id")}


def answer_control(engine: Engine, instance: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    arguments = dict(fields)
    op = arguments.pop("op", None)
    if not isinstance(op, str) or op not in _KEYS:
        raise InvalidArgumentError(f"control's op must be {' or '.join(_KEYS)}, not {shown(op)}")
    for key in arguments:
        if key not in _KEYS[op]:
            raise InvalidArgumentError(f"control's op {op!r} takes no {shown(key)}")
    if op == "adapters":
        return {"adapters": engine.adapters()}
    if op == "info":
        return {"instance": instance, **engine.info()}
    if not isinstance(arguments.get("text", ""), str) or arguments.keys().isdisjoint(_PROMPTS):
        raise InvalidArgumentError(
            "control's op 'tokenize' needs text, as a string, or messages, or chunks"
        )
    if arguments.keys() & {"chunks", "chunk_types"}:
        arguments["chunks"] = pair_chunks(
            arguments.get("chunks"), arguments.pop("chunk_types", None)
        )
    adapter = arguments.pop("adapter_id", None)
    if not isinstance(adapter, str | None):
        raise InvalidArgumentError(f"adapter_id must be a string, not {shown(adapter)}")
    token_ids = engine.tokenize(Request(adapter=adapter, **arguments))
    return {"token_ids": token_ids, "count": len(token_ids)}
