"""Renders a chat, and makes sure that its template left out nothing that the caller sent."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from loraplex.inputs import history
from loraplex.inputs.history import Chat
from loraplex.inputs.request import Request
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.text import sandbox
from loraplex.text.tokenizer import Tokenizer

# Templates show or leave out a message's labels and its earlier reasoning by design.
_STANDARD_FIELDS = frozenset(
    (
        "role",
        "content",
        "tool_calls",
        "tool_call_id",
        "name",
        "id",
        "reasoning_content",
        "reasoning",
    )
)
# Digits, which survive a template's filters and escaping.
_MARK, _MARKS = "90817263{:05}{:05}", re.compile(r"90817263(\d{5})(\d{5})")
_REMEDY = "or serve a template that does with --chat-template"


def render_whole(tokenizer: Tokenizer, chat: Chat, request: Request) -> str:
    tools, variables = request.tools, request.chat_template_kwargs
    continues, opens = request.continue_final_message, request.add_generation_prompt
    if continues and opens:
        raise InvalidArgumentError("continue_final_message needs add_generation_prompt to be false")
    opens = request.task == "generate" and not continues if opens is None else opens
    render = partial(tokenizer.render, opens_answer=opens, continues=continues)
    if history.has_thinking(chat) and tokenizer.chat_template:
        chat = history.with_thinking_as_read(
            chat, sandbox.words_in(_chosen_template(tokenizer, tools))
        )
    try:
        text = render(chat, tools, variables)
    except InvalidArgumentError as error:
        if "can only concatenate str" not in str(error) or not any(map(_calls, chat)):
            raise
        text = render(chat := history.with_arguments_as_text(chat), tools, variables)

    def attempt(chat: Chat, tools: Any) -> str | None:
        with contextlib.suppress(InvalidArgumentError):  # the template objects, so it has looked
            return render(chat, tools, variables)
        return None

    if tools and not _forces_call(request) and attempt(chat, None) == text:
        raise InvalidArgumentError(
            "tools would be ignored, because this chat template never shows them to the model. "
            f"Leave them out, force a call with tool_choice, {_REMEDY}"
        )
    if extra := {name for message in chat for name in message} - _STANDARD_FIELDS:
        unread = extra - sandbox.words_in(_chosen_template(tokenizer, tools))
        # A template that prints a whole message reads its fields without naming them.
        if unread and attempt(_without(chat, unread), tools) == text:
            refuse_fields(chat, unread)

    if [message["role"] for message in chat] == ["user"]:
        return text
    lost = _lost(chat, attempt(_marked(chat), tools))
    if (calls := _places(chat, of_calls=True)) and set(calls) <= set(lost):
        chat = [_with_calls_as_text(message) for message in chat]
        text = render(chat, tools, variables)
        lost = _lost(chat, attempt(_marked(chat), tools))
    for index, call in lost:
        what = f"messages[{index}]" + (f".tool_calls[{call - 1}]" if call else "")
        raise InvalidArgumentError(
            f"{what}, with the role {shown(chat[index]['role'])}, would be ignored, because this "
            f"chat template never shows it to the model. Put it in a user's message, {_REMEDY}"
        )
    return text


def refuse_fields(chat: Chat, unread: set[str] | None = None) -> None:
    """Those in `unread`, or else any that is not standard. An empty field says nothing."""
    for index, message in enumerate(chat):
        for name, value in message.items():
            if value and name not in _STANDARD_FIELDS and (unread is None or name in unread):
                raise InvalidArgumentError(
                    f"messages[{index}] has the field {shown(name)}, which this model's chat "
                    "format never reads. Leave it out"
                )


def _forces_call(request: Request) -> bool:
    """Then the schema tells the model all that it needs: each alternative names one tool."""
    schema = request.sampling.get("json_schema")
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        names = {_function(tool)["name"] for tool in request.tools or ()}
        calls = (schema or {}).get("anyOf", [schema])
        return all(call["properties"]["name"]["const"] in names for call in calls)
    except (AttributeError, KeyError, TypeError):
        return False


def _chosen_template(tokenizer: Tokenizer, tools: Any) -> str:
    templates = tokenizer.chat_template
    if not isinstance(templates, Mapping):
        return templates
    return templates.get("tool_use" if tools and "tool_use" in templates else "default", "")


def _without(chat: Chat, names: set[str]) -> Chat:
    return [{name: x for name, x in message.items() if name not in names} for message in chat]


def _function(holder: Mapping[str, Any]) -> Any:
    """transformers also takes a tool or a call that is not wrapped."""
    return holder.get("function", holder)


def _calls(message: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    return message.get("tool_calls") or ()


def _text(message: Mapping[str, Any]) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(x.get("text", "") for x in content)


def _places(chat: Chat, *, of_calls: bool) -> list[tuple[int, int]]:
    """What must be shown, as (message, 0) for a message's text and (message, 1 + call) for a call.

    Text beside a call need not be, since formats such as Llama 3's have no place for it.
    """
    if of_calls:
        return [(i, 1 + call) for i, x in enumerate(chat) for call in range(len(_calls(x)))]
    return [(i, 0) for i, x in enumerate(chat) if _text(x).strip() and not _calls(x)]


def _marked(chat: Chat) -> Chat:
    """With a mark at each of the `_places`. Text has it at both ends, as templates cut text."""
    marked = [dict(message) for message in chat]
    for index, _ in _places(chat, of_calls=False):
        mark = _MARK.format(index, 0)
        marked[index]["content"] = _with_text(chat[index], mark + _text(chat[index]) + mark)
    for index, message in enumerate(marked):
        if calls := _calls(message):
            message["tool_calls"] = [
                _renamed(call, _MARK.format(index, 1 + number)) for number, call in enumerate(calls)
            ]
    return marked


def _with_text(message: Mapping[str, Any], text: str) -> Any:
    """Its content in the form that it has, with its images and that text."""
    if isinstance(message["content"], str):
        return text
    return [*(x for x in message["content"] if "text" not in x), {"type": "text", "text": text}]


def _renamed(call: Mapping[str, Any], suffix: str) -> dict[str, Any]:
    function = {**_function(call), "name": _function(call)["name"] + suffix}
    return {**call, "function": function} if "function" in call else function


def _lost(chat: Chat, marked_text: str | None) -> list[tuple[int, int]]:
    if marked_text is None:
        return []
    shown_places = {(int(index), int(call)) for index, call in _MARKS.findall(marked_text)}
    places = _places(chat, of_calls=False) + _places(chat, of_calls=True)
    return sorted(set(places) - shown_places)


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """For a template that knows no calls: each as the JSON that a forced call is written in."""
    if not _calls(message):
        return message
    lines = [_text(message)] if _text(message) else []
    for function in map(_function, _calls(message)):
        call = {"name": function["name"], "arguments": function.get("arguments", {})}
        lines.append(json.dumps(call, ensure_ascii=False))
    return _without([message], {"tool_calls"})[0] | {
        "content": _with_text(message, "\n".join(lines))
    }
