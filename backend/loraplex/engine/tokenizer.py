"""Prompts to token ids and back, through transformers' tokenizer and chat template."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from loraplex.engine.request import Request
from loraplex.errors import InvalidArgumentError, shown
from loraplex.parsing import require_utf8
from loraplex.paths import ascii_alias

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    """Safe to call from any thread."""

    def __init__(self, folder: Path) -> None:
        # With no files, transformers would build an empty tokenizer of the model's family.
        if not any((folder / name).exists() for name in _TOKENIZER_FILES):
            raise InvalidArgumentError(f"{folder} has none of {', '.join(_TOKENIZER_FILES)}")
        try:
            with ascii_alias(folder) as alias:
                self._tokenizer: Any = AutoTokenizer.from_pretrained(alias, trust_remote_code=False)
        except Exception as error:  # each tokenizer format fails in its own way
            raise InvalidArgumentError(f"cannot load the tokenizer in {folder}: {error}") from error
        # The first call clears any saved truncation and padding, which no other thread may see.
        self._tokenizer.encode("")
        # Ten times quicker than going through transformers, and it runs for every token.
        self._decoder: Any = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        self.eos_token_id: int | None = self._tokenizer.eos_token_id
        self.has_chat_template = bool(self._tokenizer.chat_template)

    def decode(self, token_ids: Sequence[int], *, special: bool = False) -> str:
        return self._decoder.decode(token_ids, skip_special_tokens=not special)

    def encode(self, request: Request) -> list[int]:
        if (
            sum(form is not None for form in (request.text, request.input_ids, request.messages))
            != 1
        ):
            raise InvalidArgumentError("give exactly one of text_input, input_ids and messages")
        if request.tools is not None and request.messages is None:
            raise InvalidArgumentError("tools go into the chat template, so they need messages")
        if request.input_ids is not None:
            token_ids = [int(token) for token in request.input_ids]
        else:
            is_chat = request.text is None
            text = self._render(request) if request.text is None else request.text
            require_utf8(text, "the prompt")
            # A template writes its own special tokens.
            token_ids = self._tokenizer.encode(text, add_special_tokens=not is_chat, verbose=False)
        if not token_ids or request.text == "":  # a lone BOS is no prompt either
            raise InvalidArgumentError("the prompt is empty")
        return token_ids

    def _render(self, request: Request) -> str:
        messages, tools = request.messages, request.tools
        if not _is_list_of_objects(messages) or not messages:
            raise InvalidArgumentError("messages must be a list of one or more objects")
        if tools is not None and not _is_list_of_objects(tools):
            raise InvalidArgumentError("tools must be a list of objects")
        if not self.has_chat_template:
            raise InvalidArgumentError("this model has no chat template: send text_input instead")
        flat = [_flatten(message, index) for index, message in enumerate(messages)]
        try:
            return self._tokenizer.apply_chat_template(
                flat, tools=tools or None, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidArgumentError(f"the chat template rejects the messages: {error}") from None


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
