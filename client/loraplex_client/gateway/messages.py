"""Reads a chat's messages and tools, into the forms that chat templates take."""

import contextlib
import json
from typing import Any

from loraplex_client.gateway.body import Body

Json = dict[str, Any]

# Marks for another server's prompt cache. Ours caches every prefix.
_CACHE_MARKS = ("prompt_cache_breakpoint", "cache_control")
# Clients send a reply back as they got it, with what their SDK has added.
_ECHOED = ("annotations", "parsed", "provider_specific_fields")
_NOT_IMPLEMENTED = ("audio", "function_call")
# transformers' spellings of an image part, which the engine reads.
_IMAGE_KEYS = ("url", "image")


def read_messages(body: Body, *, required: bool = True) -> list[Json] | None:
    messages = body.take("messages", list, required=required)
    if messages is None:
        return None
    if not (messages and all(isinstance(message, dict) for message in messages)):
        raise body.error("messages", "must be a list of one or more objects")
    return [_read_message(Body(x, f"messages[{index}]")) for index, x in enumerate(messages)]


def read_tools(body: Body) -> dict[str, Json]:
    """By name, each as it was given, since a template prints it whole."""
    tools: dict[str, Json] = {}
    for index, given in enumerate(body.take("tools", list) or []):
        tool = Body(given, f"tools[{index}]")
        function = _take_function(tool)
        tool.finish(_CACHE_MARKS)
        if (name := function.take("name", str, required=True)) in tools or not name:
            raise function.error("name", "must be a name that no other tool has")
        function.take("parameters", dict)
        function.take("strict", bool)
        function.finish(("description", "return"))  # transformers' get_json_schema writes the last
        tools[name] = given
    return tools


def read_tool_choice(body: Body, tools: dict[str, Json]) -> tuple[str, dict[str, Json]]:
    """Gives none, auto, required or named, and the tools that may be called."""
    given = body.take("tool_choice", str, dict) or "auto"
    if isinstance(given, str):
        if given not in ("none", "auto", "required"):
            raise body.error("tool_choice", "must be none, auto, required, or one of the tools")
        mode, allowed = given, tools
    else:
        choice = Body(given, "tool_choice")
        if given.get("type") == "allowed_tools":
            subset = choice.take_object("allowed_tools", required=True)
            mode = subset.take_one_of("mode", "auto", "required")
            named = subset.take_objects("tools", required=True)
            subset.finish()
            choice.finish(("type",))
        else:
            mode, named = "named", [choice]
        names = {_chosen_name(each, tools) for each in named}
        allowed = {name: tool for name, tool in tools.items() if name in names}
    if mode in ("required", "named") and not allowed:
        raise body.error("tool_choice", "needs tools")
    return mode, allowed


def _chosen_name(choice: Body, tools: dict[str, Json]) -> str:
    function = _take_function(choice)
    if (name := function.take("name", str, required=True)) not in tools:
        raise function.error("name", "must be one of the tools")
    function.finish(("description", "parameters", "strict"))  # some repeat the whole definition
    choice.finish()
    return name


def _take_function(holder: Body) -> Body:
    holder.take_one_of("type", "function")
    return holder.take_object("function", required=True)


def _read_message(fields: Body) -> Json:
    """Templates test whether a key is there, know no developer, and print arguments as JSON."""
    role, content = fields.take("role", str), fields.take("content", str, list)
    if isinstance(content, list):
        parts = (Body(x, f"{fields.path}.content[{index}]") for index, x in enumerate(content))
        content = [*map(_read_part, parts)] or None
    if refusal := fields.take("refusal", str):
        said = [{"type": "text", "text": content}] if isinstance(content, str) else content
        content = [*said, {"type": "text", "text": refusal}] if content else refusal
    if content is None and role in ("assistant", "tool"):
        content = ""
    calls = [_read_call(call) for call in fields.take_objects("tool_calls")]
    for name in _NOT_IMPLEMENTED:
        if fields.take(name):
            raise fields.error(name, "is not implemented")
    for name in (*_CACHE_MARKS, *_ECHOED):
        fields.take(name)
    message = {"role": "system" if role == "developer" else role, "content": content}
    # The engine refuses any of the rest that its template does not read.
    message |= {"tool_calls": calls, **fields.take_rest()}
    return {key: value for key, value in message.items() if value not in (None, [])}


def _read_part(part: Body) -> Json:
    kind = part.take("type", str, required=True)
    if kind in ("text", "refusal"):
        read = {"type": "text", "text": part.take(kind, str, required=True)}
    elif kind in ("image_url", "image"):
        read = {"type": kind} | {key: url for key in _IMAGE_KEYS if (url := part.take(key))}
        if isinstance(url := part.take("image_url", str, dict), dict):
            image = Body(url, f"{part.path}.image_url")
            url = image.take("url", str, required=True)
            image.finish(("detail",))  # only a hint: the model's processor sets the resolution
        read |= {"image_url": url} if url else {}
    else:
        raise part.error("type", f"must be text, image_url or refusal, not {kind[:40]!r}")
    part.finish(_CACHE_MARKS)
    return read


def _read_call(call: Body) -> Json:
    function = _take_function(call)
    name = function.take("name", str, required=True)
    arguments = function.take("arguments", str, dict) or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    read = {"id": given} if (given := call.take("id", str)) is not None else {}
    function.finish(("parsed_arguments",))
    call.finish(("index", *_CACHE_MARKS))
    return read | {"type": "function", "function": {"name": name, "arguments": arguments}}
