"""Reads a request of the Responses API as a chat."""

from dataclasses import dataclass
from typing import Any

from loraplex_client.gateway.body import Body, FieldError
from loraplex_client.gateway.exchange import Json, as_chat
from loraplex_client.gateway.fields import CompletionRequest

# They say who asks or how to bill, or ask for more detail of things that never occur here.
_IGNORED = {
    *("service_tier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("max_tool_calls", "storage_routing", "access_programs"),
}
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "context_management": ([],),
    "truncation": ("disabled",),
    **dict.fromkeys(("background_options", "conversation", "image", "moderation", "prompt"), ()),
}
_LOGPROBS = "message.output_text.logprobs"
_ITEM_LABELS = ("id", "status")


@dataclass
class ResponseRequest:
    chat: CompletionRequest
    messages: list[Json]  # without the instructions
    is_stored: bool
    echoed: Json  # the fields that a response repeats


def read_request(body: Body, earlier: list[Json], previous_id: str | None) -> ResponseRequest:
    """`earlier` is the conversation of the previous response."""
    given = body.take("input", str, list, required=not earlier) or []
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    messages = add_items(earlier, items)
    if not messages:
        raise FieldError("input", "must not be empty")
    kinds = {"instructions": str, "metadata": dict, "parallel_tool_calls": bool, "store": bool}
    kinds |= {"max_output_tokens": int, "top_logprobs": int, "user": str, "safety_identifier": str}
    kinds |= {"tools": list, "text": dict, "reasoning": dict}
    own = {name: body.take(name, kind) for name, kind in kinds.items()}
    choice = body.take("tool_choice", str, dict) or "auto"
    wants_scores = _LOGPROBS in (body.take("include", list) or ())
    body.take_object("stream_options").finish(neutral={"include_obfuscation": (False,)})
    reasoning = Body(own["reasoning"] or {}, "reasoning")
    system = [{"role": "system", "content": own["instructions"]}] if own["instructions"] else []
    chat = {
        "messages": [*system, *messages],
        "tools": [_read_tool(Body(x, f"tools[{i}]")) for i, x in enumerate(own["tools"] or ())],
        "tool_choice": _read_choice(choice),
        "parallel_tool_calls": own["parallel_tool_calls"],
        "response_format": _read_format(Body(own["text"] or {}, "text")),
        "reasoning_effort": reasoning.take("effort", str),
        "thinking_token_budget": body.take("thinking_token_budget", int),
        "max_tokens": own["max_output_tokens"],
        "logprobs": wants_scores,
        "top_logprobs": own["top_logprobs"] if wants_scores else None,
        "user": own["user"] or own["safety_identifier"],
    }
    # The thinking itself is returned, so there is nothing to summarise.
    reasoning.finish(("summary", "generate_summary"), {"context": ("auto",), "mode": ("standard",)})
    asked = as_chat(body, chat, {})
    body.finish(_IGNORED, _NEUTRAL)
    echoed = own | {name: asked.options[name] for name in ("temperature", "top_p")}
    echoed |= {
        "tools": own["tools"] or [],
        "tool_choice": choice,
        "parallel_tool_calls": own["parallel_tool_calls"] is not False,
        "store": bool(own["store"]),
        "previous_response_id": previous_id,
        "text": own["text"] or {"format": {"type": "text"}},
        "metadata": own["metadata"] or {},
        "truncation": "disabled",
    }
    return ResponseRequest(asked, messages, bool(own["store"]), echoed)


def add_items(earlier: list[Json], items: list[Any]) -> list[Json]:
    """The thinking, text and calls of one turn are several items, and one message."""
    messages, turn = list(earlier), None

    def own_turn(*, is_new: bool = False) -> Json:
        nonlocal turn
        if turn is None or is_new:
            messages.append(turn := {"role": "assistant"})
        return turn

    for index, given in enumerate(items):
        item = Body(given, f"input[{index}]")
        kind = item.take("type", str) or "message"
        if kind == "message":
            role = item.take("role", str, required=True)
            content = _read_content(item, "content")
            if role == "assistant":
                own_turn(is_new=turn is not None and "content" in turn)["content"] = content
            else:
                messages.append({"role": role, "content": content})
                turn = None
            item.finish((*_ITEM_LABELS, "phase"))
        elif kind == "reasoning":
            parts = [item.take_objects(name) for name in ("content", "summary")]
            text = "\n".join(part.take("text", str, required=True) for part in parts[0] or parts[1])
            own_turn(is_new=True)["reasoning_content"] = text
            item.finish((*_ITEM_LABELS, "encrypted_content"))
        elif kind == "function_call":
            function = {name: item.take(name, str, required=True) for name in ("name", "arguments")}
            call = {"id": item.take("call_id", str, required=True), "function": function}
            own_turn().setdefault("tool_calls", []).append(call)
            item.finish((*_ITEM_LABELS, "parsed_arguments"), {"caller": ({"type": "direct"},)})
        elif kind == "function_call_output":
            call_id = item.take("call_id", str, required=True)
            messages.append(
                {"role": "tool", "tool_call_id": call_id, "content": _read_content(item, "output")}
            )
            turn = None
            item.finish((*_ITEM_LABELS, "name"), {"caller": ({"type": "direct"},)})
        else:
            raise item.error("type", f"is {kind[:40]!r}, which is not implemented")
    return messages


def _read_content(item: Body, name: str) -> Any:
    if isinstance(content := item.take(name, str, list, required=True), str):
        return content
    parts: list[Json] = []
    for index, given in enumerate(content):
        part = Body(given, f"{item.path}.{name}[{index}]")
        kind = part.take("type", str, required=True)
        if kind in ("input_text", "output_text", "refusal"):
            text = part.take("refusal" if kind == "refusal" else "text", str, required=True)
            parts.append({"type": "text", "text": text})
        elif kind == "input_image":
            if part.take("file_id"):
                raise part.error("file_id", "is not implemented. Send image_url, as a data URL")
            parts.append(
                {"type": "image_url", "image_url": part.take("image_url", str, required=True)}
            )
        else:
            raise part.error("type", f"is {kind[:40]!r}, which is not implemented")
        part.finish(("detail", "annotations", "logprobs", "parsed", "prompt_cache_breakpoint"))
    return parts or ""


def _read_tool(tool: Body) -> Json:
    _require_function(tool)
    function = {"name": tool.take("name", str, required=True)}
    kinds = {"description": str, "parameters": dict, "strict": bool}
    function |= {
        name: x for name, kind in kinds.items() if (x := tool.take(name, kind)) is not None
    }
    neutral = {"async": (False,), "defer_loading": (False,), "allowed_callers": (["direct"],)}
    tool.finish(("output_schema",), neutral)
    return {"type": "function", "function": function}


def _require_function(tool: Body) -> None:
    if (kind := tool.take("type", str, required=True)) != "function":
        raise tool.error(
            "type", f"is {kind[:40]!r}. This server hosts no tools, and takes only function"
        )


def _read_choice(given: Any) -> Any:
    def named(choice: Body) -> Json:
        _require_function(choice)
        function = {"name": choice.take("name", str, required=True)}
        choice.finish()
        return {"type": "function", "function": function}

    if isinstance(given, str):
        return given
    choice = Body(given, "tool_choice")
    if given.get("type") != "allowed_tools":
        return named(choice)
    subset = {
        "mode": choice.take("mode", str),
        "tools": [*map(named, choice.take_objects("tools"))],
    }
    choice.finish(("type",))
    return {"type": "allowed_tools", "allowed_tools": subset}


def _read_format(text: Body) -> Json:
    form = text.take_object("format")
    text.finish(neutral={"verbosity": ("medium",)})
    read: Json = {"type": form.take_one_of("type", "text", "json_object", "json_schema")}
    if read["type"] == "json_schema":
        read["json_schema"] = {"schema": form.take("schema", dict, required=True)}
    form.finish(("name", "description", "strict"))
    return read
