"""Reads a request of the Messages API as a chat."""

from typing import Any

from loraplex_client.gateway.body import Body, FieldError
from loraplex_client.gateway.exchange import Json, as_chat
from loraplex_client.gateway.fields import CompletionRequest, thinking_variables

# They say where to run, what to cache or how to bill, and change no answer.
_IGNORED = (
    *("cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
    *("user_profile_id", "workspace_id", "context_management"),
)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def read_request(body: Body, *, only_counts: bool = False) -> CompletionRequest:
    messages = [
        x for each in body.take_objects("messages", required=True) for x in _read_message(each)
    ]
    if not messages:
        raise FieldError("messages", "must not be empty")
    if system := body.take("system", str, list):
        messages.insert(0, {"role": "system", "content": _read_parts(system, "system")})
    output, thinking, metadata = map(body.take_object, ("output_config", "thinking", "metadata"))
    mode = thinking.take_one_of("type", "disabled", "enabled", "adaptive", "between_tools")
    last = messages[-1]
    chat = {
        "messages": messages,
        "max_tokens": body.take("max_tokens", int, required=not only_counts),
        "stop": body.take("stop_sequences", list),
        "user": metadata.take("user_id", str),
        "tools": [*map(_read_tool, body.take_objects("tools"))],
        **_read_choice(body.take_object("tool_choice")),
        "response_format": _read_format(output),
        "thinking_token_budget": thinking.take("budget_tokens", int, required=mode == "enabled"),
        "include_reasoning": thinking.take_one_of("display", "summarized", "omitted") != "omitted",
        # An assistant's last words are the start of the answer.
        "continue_final_message": last["role"] == "assistant"
        and bool(last["content"])
        and not last["tool_calls"],
    }
    if last["role"] == "assistant" and not (last["content"] or last["tool_calls"]):
        messages.pop()
    effort = output.take("effort", str)
    asked = as_chat(body, chat, thinking_variables(mode != "disabled", effort))
    for part in (output, thinking, metadata):
        part.finish()
    body.finish(_IGNORED, dict.fromkeys(("container", "mcp_servers"), ([],)))
    return asked


def _read_message(message: Body) -> list[Json]:
    """Each tool's result becomes a message of its own."""
    role, content = (
        message.take("role", str, required=True),
        message.take("content", str, list, required=True),
    )
    if role not in ("user", "assistant", "system"):
        raise message.error("role", "must be user, assistant or system")
    message.finish()
    results, parts, calls, thoughts = list[Json](), list[Json](), list[Json](), list[str]()
    for index, given in enumerate(content if isinstance(content, list) else ()):
        block = Body(given, f"{message.path}.content[{index}]")
        kind = block.take("type", str, required=True)
        if kind == "tool_result" and role == "user":
            results.append(_read_result(block))
        elif kind == "tool_use" and role == "assistant":
            function = {
                "name": block.take("name", str, required=True),
                "arguments": block.take("input", dict),
            }
            calls.append({"id": block.take("id", str, required=True), "function": function})
            block.finish(("cache_control",), {"caller": ({"type": "direct"},)})
        elif kind == "thinking" and role == "assistant":
            thoughts.append(block.take("thinking", str, required=True))
            block.finish(("signature", "cache_control"))
        else:
            parts.append(_read_part(block, kind))
    own = {
        "role": role,
        "content": content if isinstance(content, str) else parts or "",
        "tool_calls": calls,
    }
    own["reasoning_content"] = "\n".join(thoughts) or None
    return results if results and not parts else [*results, own]


def _read_result(block: Body) -> Json:
    content = _read_parts(block.take("content", str, list) or "", f"{block.path}.content")
    if block.take("is_error", bool):  # no chat template has a place for that
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        content = [{"type": "text", "text": "Error:"}, *parts]
    call_id = block.take("tool_use_id", str, required=True)
    block.finish(("cache_control",), {"status": ("completed",)})
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _read_parts(content: Any, path: str) -> Any:
    if isinstance(content, str):
        return content
    blocks = (Body(given, f"{path}[{index}]") for index, given in enumerate(content))
    return [_read_part(block, block.take("type", str, required=True)) for block in blocks]


def _read_part(block: Body, kind: str) -> Json:
    if kind == "text":
        part = {"type": "text", "text": block.take("text", str, required=True)}
    elif kind == "image":
        source = block.take_object("source", required=True)
        if source.take_one_of("type", "base64", "url") == "url":
            url = source.take("url", str, required=True)
        else:
            media, data = (source.take(name, str, required=True) for name in ("media_type", "data"))
            url = f"data:{media};base64,{data}"
        source.finish()
        part = {"type": "image_url", "image_url": url}
    else:
        raise block.error("type", f"is {kind[:40]!r}, which is not implemented there")
    block.finish(("cache_control", "citations", "parsed_output"))
    return part


def _read_tool(tool: Body) -> Json:
    if (kind := tool.take("type", str) or "custom") != "custom":
        raise tool.error(
            "type", f"is {kind[:40]!r}. This server hosts no tools, and takes only custom"
        )
    function = {
        "name": tool.take("name", str, required=True),
        "description": tool.take("description", str),
        "parameters": tool.take("input_schema", dict, required=True),
        "strict": tool.take("strict", bool),
    }
    neutral = {"allowed_callers": (["direct"],), "defer_loading": (False,), "input_examples": ([],)}
    tool.finish(("cache_control", "eager_input_streaming"), neutral)
    return {"type": "function", "function": {k: x for k, x in function.items() if x is not None}}


def _read_choice(choice: Body) -> Json:
    kind = choice.take_one_of("type", *_CHOICES, "tool")
    named = {
        "type": "function",
        "function": {"name": choice.take("name", str, required=kind == "tool")},
    }
    is_single = choice.take("disable_parallel_tool_use", bool)
    choice.finish()
    is_parallel = None if is_single is None else not is_single
    return {"tool_choice": _CHOICES.get(kind, named), "parallel_tool_calls": is_parallel}


def _read_format(output: Body) -> Json | None:
    if (given := output.take("format", dict)) is None:
        return None
    form = Body(given, "output_config.format")
    form.take_one_of("type", "json_schema")
    schema = form.take("schema", dict, required=True)
    form.finish()
    return {"type": "json_schema", "json_schema": {"schema": schema}}
