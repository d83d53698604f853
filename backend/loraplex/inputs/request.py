"""What goes into the engine, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loraplex.inputs.chunks import Chunk
from loraplex.runtime.errors import LoraplexError

# One token's own entry and its likeliest alternatives, as in Triton's vLLM backend:
# {token id: {"logprob": ..., "rank": ..., "decoded_token": ...}}
# A token that holds part of a character also has "bytes".
Alternatives = dict[int, dict[str, Any]]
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


def is_long(request: Request) -> bool:
    """Whether its text is. Quick, and it raises for nothing that a request may hold."""
    parts: list[Any] = [request.text, request.input_ids, request.messages, request.tools]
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


@dataclass
class Output:
    """What one sample has added since its last output. Unstreamed, that is the whole of it."""

    index: int
    num_input_tokens: int
    adapter_digest: str
    num_cached_tokens: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    token_logprobs: list[float] | None = None
    logprobs: list[Alternatives] | None = None
    prompt_logprobs: list[Alternatives | None] | None = None  # the first token has none
    finish_reason: str | None = None

    def extend(self, later: "Output") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        if self.token_logprobs is not None and self.logprobs is not None:
            self.token_logprobs += later.token_logprobs or []
            self.logprobs += later.logprobs or []
        self.finish_reason = later.finish_reason


class Update(NamedTuple):
    """News of a request. Unless it is aborted, a request gets exactly one that is final."""

    request: Request
    outputs: Sequence[Output]
    final: bool
    error: LoraplexError | None = None
