"""Reads the body of an OpenAI request as a prompt and sampling keys."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from loraplex_client.errors import InvalidArgumentError
from loraplex_client.gateway.tool_calls import call_schema

_MAX_PROMPTS, _COMPLETION_TOKENS = 256, 16
_MAX_OPTION_BYTES = 16 * 2**20  # over all the prompts, since each is sent with its own copy
# Passed on as they are. The engine checks them.
_SAMPLING = {
    *("temperature", "top_p", "stop", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty"),
    *("top_k", "min_p", "min_tokens", "repetition_penalty", "stop_token_ids", "ignore_eos"),
    *("timeout_s", "cache_salt", "json_schema", "regex", "choice"),
}
# vLLM's spellings.
_GUIDES = {"json": "json_schema", "regex": "regex", "choice": "choice"}
# They say who asks or how to bill, and change no answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "request_id"),
}
# Not implemented, but for the values at which they do nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "bad_words": ([],),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "priority": (0,),
    "reasoning_effort": ("none",),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}


class FieldError(InvalidArgumentError):
    def __init__(self, field: str, complaint: str) -> None:
        super().__init__(f"{field[:80]} {complaint}")
        self.field = field[:80]


class Body:
    """Hands out each field once, so that what is left over can be refused. Null is unset."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = {name: value for name, value in fields.items() if value is not None}

    def take(self, name: str, *kinds: type, required: bool = False) -> Any:
        value = self._fields.pop(name, None)
        if value is None and required:
            raise FieldError(name, "is required")
        if value is not None and kinds and type(value) not in kinds:
            words = {str: "a string", int: "a whole number", bool: "true or false"}
            words |= {list: "a list", dict: "an object"}
            raise FieldError(name, f"must be {' or '.join(words[kind] for kind in kinds)}")
        return value

    def finish(self, **own: Any) -> None:
        """Given the neutral values that depend on the route."""
        neutral = _NEUTRAL | {name: (value,) for name, value in own.items()}
        for name, value in self._fields.items():
            if name in neutral and value not in neutral[name]:
                raise FieldError(name, f"is implemented only as {json.dumps(neutral[name][0])}")
            if name not in neutral and name not in _IGNORED:
                raise FieldError(name, "is not a field that this server knows")


@dataclass
class Asked:
    model: str | None
    prompts: list[Any]
    options: dict[str, Any]  # for the client: sampling keys, and the tools
    stream: bool
    wants_usage: bool  # at the end of a stream
    echo: bool = False
    only_echo: bool = False
    tool_names: frozenset[str] = frozenset()  # whose calls are looked for in the answer
    max_calls: int | None = None


def read_completion(body: Body) -> Asked:
    prompt = body.take("prompt", str, list, required=True)
    prompts = [prompt] if isinstance(prompt, str) or _are_tokens(prompt) else prompt
    if not 0 < len(prompts) <= _MAX_PROMPTS or not all(
        isinstance(each, str) or _are_tokens(each) for each in prompts
    ):
        raise FieldError("prompt", f"must be text or token ids, or up to {_MAX_PROMPTS} of either")
    asked = _read_shared(body, prompts)
    options = asked.options
    asked.echo, count = bool(body.take("echo", bool)), body.take("logprobs", int, bool)
    options["logprobs"] = None if count is False else count and int(count)
    if asked.echo:
        options["prompt_logprobs"] = options["logprobs"]
        asked.only_echo = options["max_tokens"] == 0
    if asked.only_echo or options["max_tokens"] is None:
        options["max_tokens"] = 1 if asked.only_echo else _COMPLETION_TOKENS
    body.finish(add_special_tokens=True)
    return asked


def read_chat(body: Body) -> Asked:
    asked = _read_shared(body, [read_messages(body)])
    options = asked.options
    options["fill_context"] = True
    options["chat_template_kwargs"] = body.take("chat_template_kwargs", dict) or None
    wanted, count = body.take("logprobs", bool), body.take("top_logprobs", int)
    if count and not wanted:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    options["logprobs"] = count or 0 if wanted else None

    tools, choice = read_tools(body), body.take("tool_choice", str, dict) or "auto"
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    asked.max_calls = 1 if body.take("parallel_tool_calls", bool) is False else None
    if choice not in ("auto", "none"):
        if choice != "required":
            name = _function_name(choice)
            if name not in functions:
                raise FieldError("tool_choice", "must be none, auto, required, or one of the tools")
            functions = {name: functions[name]}
        if not functions:
            raise FieldError("tool_choice", "needs tools")
        options |= dict.fromkeys(_GUIDES.values()) | {
            "json_schema": call_schema(functions),
            "stop": [],
        }
    elif choice == "auto" and functions and options["json_schema"] is not None:
        options["json_schema"] = call_schema(functions, _as_object(options["json_schema"]))
    if choice != "none":
        options["tools"], asked.tool_names = tools, frozenset(functions)
    body.finish(add_special_tokens=False)
    return asked


def read_messages(body: Body, *, required: bool = True) -> Any:
    messages = body.take("messages", list, required=required)
    if messages is not None and not (messages and all(isinstance(m, dict) for m in messages)):
        raise FieldError("messages", "must be a list of one or more objects")
    return messages and [_for_template(message) for message in messages]


def read_tools(body: Body) -> list[dict[str, Any]]:
    tools = body.take("tools", list) or []
    for tool in tools:
        if not _function_name(tool) or not isinstance(
            tool["function"].get("parameters") or {}, dict
        ):
            raise FieldError("tools", "must each be a function with a name, and a schema if any")
    return tools


def _read_shared(body: Body, prompts: list[Any]) -> Asked:
    options = {name: body.take(name) for name in _SAMPLING}
    options["n"] = body.take("n", int)
    if body.take("best_of", int) not in (None, 1, options["n"]):
        raise FieldError("best_of", "is implemented only as equal to n")
    if isinstance(options["stop"], list):
        options["stop"] = [text for text in options["stop"] if text != ""]
    options["stop"] = options["stop"] or None
    if options["top_p"] == 0:  # to OpenAI, only the likeliest token
        options |= {"top_p": None, "temperature": 0}
    limits = [body.take(name, int) for name in ("max_completion_tokens", "max_tokens")]
    options["max_tokens"] = next((limit for limit in limits if limit is not None), None)

    structured = Body(body.take("structured_outputs", dict) or {})
    guides = [("json_schema", _read_format(body.take("response_format", dict)))]
    for theirs, ours in _GUIDES.items():
        guides += [(ours, body.take(f"guided_{theirs}")), (ours, structured.take(theirs))]
    structured.finish()
    for name, guide in guides:
        if guide is not None and options[name] is not None:
            raise FieldError(name, "is given twice")
        options[name] = options[name] if guide is None else guide
    if len(prompts) * len(json.dumps(options)) > _MAX_OPTION_BYTES:
        raise InvalidArgumentError(
            f"the sampling fields, counted once for each prompt, are over {_MAX_OPTION_BYTES} bytes"
        )

    wants_usage = (body.take("stream_options", dict) or {}).get("include_usage") in (True, "true")
    stream = bool(body.take("stream", bool))
    return Asked(body.take("model", str) or None, prompts, options, stream, wants_usage)


def _as_object(schema: Any) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise FieldError("json_schema", "must be a JSON object")
    return schema


def _read_format(form: dict[str, Any] | None) -> Any:
    kind = form.get("type") if form else "text"
    if form and kind == "json_schema" and isinstance(form.get("json_schema"), dict):
        schema = form["json_schema"].get("schema")
        return {"type": "object"} if schema is None else schema
    if kind not in ("text", "json_object"):
        raise FieldError("response_format", "must be text, json_object, or json_schema with one")
    return {"type": "object"} if kind == "json_object" else None


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """Templates test whether a key is there, know no developer, and print arguments as JSON."""
    message = {key: value for key, value in message.items() if value not in (None, [])}
    if message.get("role") in ("assistant", "tool"):
        message.setdefault("content", "")
    if message.get("role") == "developer":
        message["role"] = "system"
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        if _function_name(call) and isinstance(call["function"].get("arguments"), str):
            with contextlib.suppress(ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    return message


def _function_name(holder: Any) -> str | None:
    function = holder.get("function") if isinstance(holder, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def _are_tokens(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(type(x) is int for x in prompt)
