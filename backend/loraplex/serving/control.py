"""Answers the `control` input, which asks about the server and changes nothing."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, StrictInt, StrictStr

from loraplex.engine import Request
from loraplex.inputs.chunks import pair_chunks
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.validation import ListOf, Rule
from loraplex.serving.inputs import OPTIONS, read_patterns, take_options

if TYPE_CHECKING:
    from loraplex.engine.inspector import Inspector

_NAME = Rule(StrictStr | None, "a string")
_LIMIT = Rule(Annotated[StrictInt, Field(ge=0)] | None, "a whole number, 0 or more")
_TOKEN_IDS = Rule(ListOf[StrictInt], "a list of whole numbers", shows_value=False)
_PROMPTS = ("text", "messages", "chunks")
_NAMING = ("adapter_id", "adapter_patterns")
_KEYS = {
    "adapters": _NAMING,
    "info": (),
    "tokenize": (*_PROMPTS, "chunk_types", "tools", "chat_template_kwargs", *_NAMING, *OPTIONS),
    "search": ("text", "limit", "adapter_patterns"),
    "detokenize": ("token_ids", "user", *_NAMING),
    "check": ("upload", "adapter_id"),
}


def answer_control(engine: "Inspector", instance: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    arguments = dict(fields)
    op = arguments.pop("op", None)
    if not isinstance(op, str) or op not in _KEYS:
        raise InvalidArgumentError(f"control's op must be {' or '.join(_KEYS)}, not {shown(op)}")
    for key in arguments:
        if key not in _KEYS[op]:
            raise InvalidArgumentError(f"control's op {op!r} takes no {shown(key)}")
    adapter, patterns = (arguments.pop(key, None) for key in _NAMING)
    adapter, patterns = _NAME("adapter_id", adapter), read_patterns(patterns)
    if op == "adapters":
        return {"adapters": engine.adapters(adapter, patterns)}
    if op == "search":
        text, limit = _NAME("text", arguments.get("text")), _LIMIT("limit", arguments.get("limit"))
        return engine.listing.search(patterns, text or "", limit)
    options = take_options(arguments)
    if op == "check":
        return engine.check_upload(str(arguments.get("upload")), adapter or "")
    if op == "detokenize":
        token_ids = _TOKEN_IDS("token_ids", arguments.get("token_ids"))
        request = Request(
            input_ids=token_ids, adapter=adapter, adapter_patterns=patterns, **options
        )
        return {"text": engine.detokenize(request)}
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
    arguments |= options
    token_ids = engine.tokenize(Request(adapter=adapter, adapter_patterns=patterns, **arguments))
    return {"token_ids": token_ids, "count": len(token_ids)}
