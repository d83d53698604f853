"""What the engine gives a caller."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loraplex.inputs.request import Request
from loraplex.runtime.errors import LoraplexError

# One token's own entry and its likeliest alternatives, as in Triton's vLLM backend:
# {token id: {"logprob": ..., "rank": ..., "decoded_token": ...}}
# A token that holds part of a character also has "bytes".
Alternatives = dict[int, dict[str, Any]]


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
    embedding: list[float] | None = None
    # A classifier's: one row, or one for each token, with a column for each of the labels.
    logits: list[list[float]] | None = None
    probs: list[list[float]] | None = None
    labels: list[str] | None = None
    offsets: list[tuple[int, int]] | None = None  # each token's characters, if it has a row
    adapter_version: str = ""  # such as support@4, if the adapter has versions
    prompt_token_ids: list[int] | None = None  # once, with return_prompt_ids
    thinking: str = ""  # with separate_thinking
    num_thinking_tokens: int = 0  # of `token_ids`
    stop_string: str = ""  # which has ended it
    call_format: str = ""  # with tools, the one that the chat template uses

    def extend(self, later: "Output") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        if self.token_logprobs is not None and self.logprobs is not None:
            self.token_logprobs += later.token_logprobs or []
            self.logprobs += later.logprobs or []
        self.thinking += later.thinking
        self.num_thinking_tokens += later.num_thinking_tokens
        self.finish_reason, self.stop_string = later.finish_reason, later.stop_string


class Update(NamedTuple):
    """News of a request. Unless it is aborted, a request gets exactly one that is final."""

    request: Request
    outputs: Sequence[Output]
    final: bool
    error: LoraplexError | None = None
