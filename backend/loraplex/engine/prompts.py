"""Turns each form of prompt into token ids."""

from collections.abc import Iterator, Mapping
from typing import Any

from loraplex.engine.request import Request
from loraplex.errors import InvalidArgumentError, shown
from loraplex.models.tokenizer import TextRules, Tokenizer
from loraplex.parsing import require_utf8

# Long text is counted this many characters at a time. A cut adds a few tokens at most.
_SLICE, _CUT_TOKENS = 32768, 32


def encode_prompt(rules: TextRules, request: Request, limit: int) -> list[int]:
    """Text of far more than `limit` tokens is refused before most of it is read."""
    if sum(form is not None for form in (request.text, request.input_ids, request.messages)) != 1:
        raise InvalidArgumentError("give exactly one of text_input, input_ids and messages")
    if request.tools is not None and request.messages is None:
        raise InvalidArgumentError("tools go into the chat template, so they need messages")
    tokenizer = rules.tokenizer

    def encode(text: str, *, special: bool) -> list[int]:
        _check_length(tokenizer, require_utf8(text, "the prompt"), limit)
        return tokenizer.encode(text, special=special)

    if request.input_ids is not None:
        token_ids = [int(token) for token in request.input_ids]
    elif request.text is not None:
        token_ids = encode(request.text, special=True)
    elif tokenizer.chat_template or not rules.turn_tokens:
        # A template writes its own special tokens.
        token_ids = encode(tokenizer.render(_read_chat(request), request.tools), special=False)
    else:
        token_ids = []
        for opener, text in _turns(rules.turn_tokens, request):
            if len(token_ids) > limit:
                raise _too_long(limit)
            token_ids += opener + ([] if text is None else encode(text, special=True))
    if not token_ids or request.text == "":  # a lone BOS is no prompt either
        raise InvalidArgumentError("the prompt is empty")
    return token_ids


def _turns(tokens: Mapping[str, int], request: Request) -> Iterator[tuple[list[int], str | None]]:
    """Baichuan's format. As in its publisher's code, a last assistant's turn is continued."""
    messages = _read_chat(request)
    if request.tools or any(message.get("tool_calls") for message in messages):
        raise InvalidArgumentError("this model's chat format has no tools: set --chat-template")
    for index, message in enumerate(messages):
        role = message["role"]
        if role not in tokens and (role != "system" or index):
            raise InvalidArgumentError(
                f"messages[{index}] has the role {shown(role)}. This model's chat format has "
                "user and assistant, after at most one system message"
            )
        yield [tokens[role]] if role in tokens else [], message["content"]
    if messages[-1]["role"] != "assistant":
        yield [tokens["assistant"]], None


def _check_length(tokenizer: Tokenizer, text: str, limit: int) -> None:
    count = 0
    for end in range(_SLICE, len(text), _SLICE):
        count += len(tokenizer.encode(text[end - _SLICE : end], special=False)) - _CUT_TOKENS
        if count > limit:
            raise _too_long(limit)


def _too_long(limit: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the prompt is too long for the model's context: it has over {limit} tokens"
    )


def _read_chat(request: Request) -> list[dict[str, Any]]:
    messages, tools = request.messages, request.tools
    if not _is_list_of_objects(messages) or not messages:
        raise InvalidArgumentError("messages must be a list of one or more objects")
    if tools is not None and not _is_list_of_objects(tools):
        raise InvalidArgumentError("tools must be a list of objects")
    return [_flatten(message, i) for i, message in enumerate(messages)]


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def _flatten(message: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Text templates take content as one string, and would print a list of parts as Python."""
    content = message.get("content")
    if not isinstance(message.get("role"), str):
        raise InvalidArgumentError(f"messages[{index}] has no role")
    if content is None and message.get("tool_calls"):
        content = ""
    if _is_list_of_objects(content) and content is not None:
        for part in content:
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise InvalidArgumentError(
                    f"messages[{index}] has a part of type {shown(part.get('type'))} with no text"
                )
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InvalidArgumentError(f"messages[{index}] needs content: a string or text parts")
    return {**message, "content": content}
