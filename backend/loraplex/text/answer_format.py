"""How a model marks its thinking and its tool calls, as its chat template shows."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ThinkingMarks(NamedTuple):
    opening: str
    closing: str
    lead: str = ""  # which comes before the answer, and is no part of it
    tokens: tuple[str, ...] = ()  # in them, which may be special tokens


THINK = ThinkingMarks("<think>", "</think>", "", ("<think>", "</think>"))
_HARMONY = ThinkingMarks(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
    ("<|channel|>", "<|message|>", "<|end|>", "<|start|>"),
)
# Each by a text that its templates have. The first that is found wins.
_THINKING = {
    "<|channel|>": _HARMONY,
    "<channel|>": ThinkingMarks(
        "<|channel>thought", "<channel|>", "", ("<|channel>", "<channel|>")
    ),
    "[THINK]": ThinkingMarks("[THINK]", "[/THINK]", "", ("[THINK]", "[/THINK]")),
    "think>": THINK,
}
_CALLS = {
    "<|channel|>": "harmony",
    "<|tool_call>": "gemma",
    "[TOOL_CALLS]": "mistral",
    "\uff5cDSML\uff5c": "deepseek",
    "tool\u2581call\u2581begin": "deepseek",
    "<arg_key>": "glm",
    "<parameter=": "qwen-xml",
    "<|header_start|>": "pythonic",
    "<|tool_call|>": "granite",
}


def thinking_marks(template: Any) -> ThinkingMarks | None:
    text = _source(template)
    return next((marks for sign, marks in _THINKING.items() if sign in text), None)


def call_format(template: Any) -> str:
    """`json` is the format of Hermes, Qwen3 and Granite 4, and Llama 3's bare objects."""
    text = _source(template)
    return next((name for sign, name in _CALLS.items() if sign in text), "json")


def _source(template: Any) -> str:
    return "".join(template.values()) if isinstance(template, Mapping) else template or ""
