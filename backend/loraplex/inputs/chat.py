"""Turns chat messages into chunks."""

from collections.abc import Iterator, Mapping
from typing import Any

from loraplex.inputs.chunks import TOKENS, Chunk
from loraplex.inputs.request import Request
from loraplex.inputs.template_checks import refuse_fields, render_whole
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.text.tokenizer import TextRules, Tokenizer

Labelled = tuple[Chunk, str]  # with where in the request it came from
_IMAGE_TYPES = ("image_url", "image")
_MAX_MESSAGES = _MAX_CALLS = 10_000
# The last two are marks for another server's prompt cache. Ours caches every prefix.
_PART_FIELDS = {
    "type",
    "text",
    "image_url",
    "image",
    "url",
    "cache_control",
    "prompt_cache_breakpoint",
}


def chat_chunks(rules: TextRules, request: Request) -> tuple[list[Labelled], bool]:
    """The chunks, and whether their text gets the tokenizer's own special tokens."""
    messages, tools, tokenizer = request.messages, request.tools, rules.tokenizer
    if not _is_list_of_objects(messages) or not messages:
        raise InvalidArgumentError("messages must be a list of one or more objects")
    if len(messages) > _MAX_MESSAGES:
        raise InvalidArgumentError(
            f"there are {len(messages)} messages, and the limit is {_MAX_MESSAGES}"
        )
    if tools is not None and not _is_list_of_objects(tools):
        raise InvalidArgumentError("tools must be a list of objects")
    if not isinstance(request.chat_template_kwargs, Mapping | None):
        raise InvalidArgumentError("chat_template_kwargs must be an object")
    images: list[Labelled] = []
    chat = [_read_message(m, f"messages[{i}]", tokenizer, images) for i, m in enumerate(messages)]
    if rules.turn_tokens and not tokenizer.chat_template:
        return [(chunk, "the prompt") for chunk in _turns(rules.turn_tokens, chat, request)], True

    text = render_whole(tokenizer, chat, request)
    if tokenizer.processor is None:
        return [(Chunk(text), "the prompt")], False  # a template writes its own special tokens
    first, *rest = text.split(tokenizer.processor.placeholder)
    if len(rest) != len(images):
        raise InvalidArgumentError(
            f"the messages have {len(images)} images, and the chat template wrote {len(rest)} of "
            f"{tokenizer.processor.placeholder}. It may show images only in a user's message"
        )
    chunks = [(Chunk(first), "the prompt")]
    for image, after in zip(images, rest, strict=True):
        chunks += [image, (Chunk(after), "the prompt")]
    # transformers' rule for processors, since LLaVA's templates leave BOS to the tokenizer.
    return chunks, not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))


def with_strict_tools(request: Request) -> dict[str, Any]:
    """Its sampling keys, with a guide for strict tools' calls unless it has a grammar already."""
    sampling, tools = dict(request.sampling), request.tools or ()
    has_grammar = any(sampling.get(key) is not None for key in ("json_schema", "regex", "choice"))
    if not has_grammar and _is_list_of_objects(tools):
        functions = (tool.get("function", tool) for tool in tools)
        if any(isinstance(x, Mapping) and x.get("strict") is True for x in functions):
            sampling["json_schema"] = {"x-tool-calls": list(tools)}
    return sampling


def refuse_placeholder(tokenizer: Tokenizer, text: str, label: str) -> str:
    if tokenizer.processor is not None and tokenizer.processor.placeholder in text:
        raise InvalidArgumentError(
            f"{label} has the image placeholder {tokenizer.processor.placeholder} in its text. "
            "Leave it out: each image chunk or image part gets its own"
        )
    return text


def _turns(
    tokens: Mapping[str, int], chat: list[dict[str, Any]], request: Request
) -> Iterator[Chunk]:
    """Baichuan's format. As in its publisher's code, a last assistant's turn is continued."""
    if request.tools or any(message.get("tool_calls") for message in chat):
        raise InvalidArgumentError("this model's chat format has no tools: set --chat-template")
    refuse_fields(chat)
    for index, message in enumerate(chat):
        role = message["role"]
        if role in tokens:
            yield Chunk([tokens[role]], TOKENS)
        elif role != "system" or index:
            raise InvalidArgumentError(
                f"messages[{index}] has the role {shown(role)}. This model's chat format has "
                "user and assistant, after at most one system message"
            )
        yield Chunk(message["content"])
    is_open = request.add_generation_prompt is not False and not request.continue_final_message
    if is_open and chat[-1]["role"] != "assistant":
        yield Chunk([tokens["assistant"]], TOKENS)


def _read_message(
    message: Mapping[str, Any], label: str, tokenizer: Tokenizer, images: list[Labelled]
) -> dict[str, Any]:
    """With its content in the form that the template reads. Adds its images to `images`."""
    content = message.get("content")
    if not isinstance(message.get("role"), str):
        raise InvalidArgumentError(f"{label} has no role")
    if calls := message.get("tool_calls"):
        _check_calls(calls, label)
        content = "" if content is None else content
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if content is None or not _is_list_of_objects(content):
        raise InvalidArgumentError(f"{label} needs content: a string or a list of parts")
    parts, texts = [], []
    for index, part in enumerate(content):
        if part.get("type") in _IMAGE_TYPES and tokenizer.processor is not None:
            where = f"{label}.content[{index}]"
            images.append((_read_image(part, where), where))
            parts.append({"type": "image"})
            texts.append(tokenizer.processor.placeholder)
        elif part.get("type") == "text" and isinstance(part.get("text"), str):
            texts.append(refuse_placeholder(tokenizer, part["text"], label))
            parts.append({"type": "text", "text": part["text"]})
        else:
            hint = ": this model takes no images" if part.get("type") in _IMAGE_TYPES else ""
            raise InvalidArgumentError(
                f"{label} has a part of type {shown(part.get('type'))} with no text{hint}"
            )
        for name, value in part.items():
            if value is not None and name not in _PART_FIELDS:
                raise InvalidArgumentError(
                    f"{label} has a part with the unknown field {shown(name)}"
                )
    return {**message, "content": parts if tokenizer.template_reads_parts else "\n".join(texts)}


def _check_calls(calls: Any, label: str) -> None:
    if _is_list_of_objects(calls) and len(calls) <= _MAX_CALLS:
        functions = [call.get("function", call) for call in calls]
        if _is_list_of_objects(functions) and all(
            isinstance(x.get("name"), str) for x in functions
        ):
            return
    raise InvalidArgumentError(
        f"{label}.tool_calls must list up to {_MAX_CALLS} calls, each with a function's name"
    )


def _read_image(part: Mapping[str, Any], label: str) -> Chunk:
    """OpenAI's spelling, or transformers'."""
    url = part.get("image_url") or part.get("url") or part.get("image")
    url = url.get("url") if isinstance(url, Mapping) else url
    kind, comma, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not comma or not kind.lower().startswith("data:") or not kind.lower().endswith(";base64"):
        raise InvalidArgumentError(
            f"{label} needs a data URL, as data:image/png;base64,... The server fetches no URL "
            "and opens no path"
        )
    return Chunk(data, "image/*;base64")


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)
