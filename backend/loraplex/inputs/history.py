"""Spells a chat's earlier thinking and calls as its template reads them."""

import json
from collections.abc import Container
from typing import Any

Chat = list[dict[str, Any]]
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def has_thinking(chat: Chat) -> bool:
    return any(message.get(name) for message in chat for name in _THINKING_FIELDS[:2])


def with_thinking_as_read(chat: Chat, words: Container[str]) -> Chat:
    """`words` are the template's. gpt-oss's refuses text and thinking beside a call."""
    name = next((name for name in _THINKING_FIELDS if name in words), None)

    def respell(message: dict[str, Any]) -> dict[str, Any]:
        thought = message.get("reasoning_content") or message.get("reasoning")
        is_crowded = name == "thinking" and message.get("tool_calls") and message["content"]
        return {name: thought, **message} if name and thought and not is_crowded else message

    return [*map(respell, chat)]


def with_arguments_as_text(chat: Chat) -> Chat:
    """For templates that join the arguments to other text, as DeepSeek's do."""

    def respell(call: Any) -> Any:
        function = call.get("function")
        if function is None or isinstance(arguments := function.get("arguments", {}), str):
            return call
        text = json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**function, "arguments": text}}

    return [
        {**each, "tool_calls": [*map(respell, each["tool_calls"])]}
        if each.get("tool_calls")
        else each
        for each in chat
    ]
