"""What a caller gives the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from loraplex.inputs.chunks import Chunk
from loraplex.registry.names import first_name

# A prompt with more characters or ids takes some milliseconds to read.
_LONG_PROMPT = 16_384


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """Give exactly one of the first four. The object is also its own handle."""

    text: str | None = None
    input_ids: Sequence[int] | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    chunks: Sequence[Chunk] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None  # more variables for the template
    adapter: str | None = None  # None or empty for the base model
    sampling: Mapping[str, Any] = field(default_factory=dict)
    stream: bool = False
    echo: bool = False  # start the text with the prompt
    adapter_patterns: Sequence[str] | None = None  # to this request, other names do not exist
    task: str = "generate"  # or "classify", or "embed"
    text_pair: str | None = None  # a second text to classify, as a document is for a query
    user: str | None = None  # keeps one person on one side of an alias's split
    tenant: str | None = None  # all its requests get one share, whatever their adapters
    tenant_weight: float = 1.0
    add_special_tokens: bool | None = None  # by default, to a text and not to a chat
    add_generation_prompt: bool | None = None  # by default, unless a message is continued
    continue_final_message: bool = False


def share_of(request: Request, adapter_id: str) -> str:
    """Whose share the request counts for. No adapter's name starts with a slash."""
    return f"/{request.tenant}" if request.tenant else first_name(adapter_id)


def is_long(request: Request) -> bool:
    """Whether the prompt is slow to tokenise. It is quick, and never raises for a bad request."""
    parts: list[Any] = [
        request.text,
        request.text_pair,
        request.input_ids,
        request.messages,
        request.tools,
    ]
    if isinstance(request.chunks, Sequence):
        chunks = (chunk for chunk in request.chunks if isinstance(chunk, Chunk))
        parts += (chunk.data for chunk in chunks if str(chunk.media_type).startswith("text/"))
    size = 0
    while parts and size <= _LONG_PROMPT:
        part = parts.pop()
        if isinstance(part, str | bytes | list | tuple):
            size += len(part)
        if isinstance(part, list | tuple) and part is not request.input_ids:
            parts += part[:_LONG_PROMPT]
        elif isinstance(part, dict) and "image" not in str(part.get("type")):
            size += len(part)
            parts += part.values()
    return size > _LONG_PROMPT
