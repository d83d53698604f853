"""The formats of tool calls besides Hermes' JSON, by the names that the engine gives them.

A format's `read` gets text that starts with one of its openers. It returns the calls there and
where they end, or raises ValueError. More text after that end must not change its result.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from loraplex_client.gateway.answers import json_calls
from loraplex_client.gateway.answers.values import (
    read_gemma,
    read_json,
    read_python_calls,
    skip,
    typed,
)

Schemas = Mapping[str, Any]


class Call(NamedTuple):
    name: str
    arguments: Any
    is_checked: bool  # it is spelt as the engine spells a strict call, so the engine has checked it


Read = tuple[list[Call], int]


class Syntax(NamedTuple):
    openers: tuple[str, ...]
    closer: str  # once this has come, a call may be whole. If empty, only at the answer's end
    read: Callable[[str, Schemas], Read]
    fillers: tuple[str, ...] = ()  # which are dropped
    opens_only_first: bool = False


def _match(pattern: str, text: str, at: int = 0) -> re.Match[str]:
    if not (match := re.compile(pattern, re.DOTALL).match(text, at)):
        raise ValueError(pattern)
    return match


def _members(text: str, at: int, member: str, ending: str) -> tuple[list[re.Match[str]], int]:
    found = []
    while match := re.compile(member, re.DOTALL).match(text, at):
        found.append(match)
        at = match.end()
    return found, skip(text, at, ending)


def _qwen_xml(text: str, schemas: Schemas) -> Read:
    head = _match(r"(<tool_call>)?\s*<function=([^>\n]+)>", text)
    member = r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"
    found, end = _members(text, head.end(), member, "</function>")
    arguments = {own[1]: typed(own[2], schemas.get(head[2]), own[1]) for own in found}
    return [Call(head[2], arguments, False)], skip(text, end, "</tool_call>") if head[1] else end


def _glm(text: str, schemas: Schemas) -> Read:
    head = _match(r"<tool_call>\s*([^\s<]+)", text)
    member = r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    member += r"(?=\s*(?:<arg_key>|</tool_call>))"
    found, end = _members(text, head.end(), member, "</tool_call>")
    arguments = {own[1]: typed(own[2], schemas.get(head[1]), own[1]) for own in found}
    return [Call(head[1], arguments, False)], end


def _json_list(text: str, at: int) -> Read:
    calls, at = [], skip(text, at, r"\[")
    while True:
        item, end = read_json(text, at)
        if not isinstance(item, dict) or not isinstance(name := item.get("name"), str):
            raise ValueError("no call")
        arguments = item.get("arguments", item.get("parameters", {}))
        is_checked = len(item) == 2 and json_calls.has_strict_head(text[at:end], name)
        calls.append(Call(name, arguments, is_checked))
        if text[(at := skip(text, end, r"[,\]]")) - 1] == "]":
            return calls, at


def _granite(text: str, _: Schemas) -> Read:
    return _json_list(text, text.index(">") + 1)


def _mistral(text: str, _: Schemas) -> Read:
    if text[(at := skip(text, len("[TOOL_CALLS]"))) :].startswith("["):
        return _json_list(text, at)
    head = _match(r"([^\s\[{]+)\s*(?:\[CALL_ID\]\w*)?(\[ARGS\])?", text, at)
    arguments, end = read_json(text, head.end())
    return [Call(head[1], arguments, bool(head[2]))], end


def _gemma(text: str, _: Schemas) -> Read:
    head = _match(r"<\|tool_call>\s*call:([^\s{]+)", text)
    arguments, end = read_gemma(text, head.end())
    return [Call(head[1], arguments, True)], skip(text, end, r"<tool_call\|>")


def _harmony(text: str, _: Schemas) -> Read:
    channel = r"(?:<\|channel\|>\w+)?"
    head = _match(
        rf"{channel}\s*to=functions\.([^\s<]+)\s*{channel}\s*(?:<\|constrain\|>)?\s*(?:json)?\s*<\|message\|>",
        text,
    )
    arguments, end = read_json(text, head.end())
    return [Call(head[1], arguments, True)], end


def _deepseek_mark(words: str) -> str:
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


_BEGIN, _SEP, _END = map(_deepseek_mark, ("tool call begin", "tool sep", "tool call end"))
_DSML = "\uff5cDSML\uff5c"


def _deepseek(text: str, _: Schemas) -> Read:
    if text.startswith(_BEGIN):  # V3 and R1 have a fence, and V3.1 has none
        head = _match(rf"{_BEGIN}(?:function{_SEP}([^\s`]+)\s*```json|([^\s<]+){_SEP})", text)
        arguments, end = read_json(text, head.end())
        return [Call(head[1] or head[2], arguments, True)], skip(text, end, rf"(?:```)?\s*{_END}")
    head, ending = _match(rf'<{_DSML} ?invoke name="([^"]+)">', text), f"</{_DSML} ?invoke>"
    if text[head.end() :].lstrip().startswith("{"):
        arguments, end = read_json(text, head.end())
        return [Call(head[1], arguments, True)], skip(text, end, ending)
    member = (
        rf'\s*<{_DSML} ?parameter name="([^"]+)" string="(true|false)">(.*?)</{_DSML} ?parameter>'
    )
    found, end = _members(text, head.end(), member, ending)
    arguments = {own[1]: own[3] if own[2] == "true" else typed(own[3], None, "") for own in found}
    return [Call(head[1], arguments, False)], end


def _pythonic(text: str, _: Schemas) -> Read:
    source = text.rstrip().removesuffix("<|python_end|>")
    return [Call(*call) for call in read_python_calls(source)], len(text)


_CHANNELS = tuple(f"<|channel|>{name}" for name in ("analysis", "commentary", "final"))
SYNTAXES = {
    "qwen-xml": Syntax(("<tool_call>", "<function="), ">", _qwen_xml),
    "glm": Syntax(("<tool_call>",), "</tool_call>", _glm),
    "granite": Syntax(("<|tool_call|>", "<tool_call>"), "]", _granite),
    "mistral": Syntax(("[TOOL_CALLS]",), "[TOOL_CALLS]", _mistral),
    "gemma": Syntax(("<|tool_call>",), "<tool_call|>", _gemma, ("<|tool_response>",)),
    "harmony": Syntax(
        ("to=functions.", *(f"{channel} to=" for channel in _CHANNELS)),
        "<|",
        _harmony,
        ("<|start|>assistant", "<|end|>", "<|call|>", *(f"{x}<|message|>" for x in _CHANNELS)),
    ),
    "deepseek": Syntax(
        (_BEGIN, f"<{_DSML}invoke", f"<{_DSML} invoke"),
        ">",
        _deepseek,
        (
            *map(_deepseek_mark, ("tool calls begin", "tool calls end")),
            *(
                f"<{end}{_DSML}{x}>"
                for end in ("", "/")
                for x in ("function_calls", "tool_calls", " calls")
            ),
        ),
    ),
    "pythonic": Syntax(("[",), "", _pythonic, ("<|python_start|>", "<|python_end|>"), True),
}
# A tokenizer may have these as special tokens, which the engine must then leave in the text.
MARKERS = (
    *json_calls.MARKERS,
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|tool_call|>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *(_BEGIN, _SEP, _END, _DSML),
)
