"""A request as the engine gets it from the intake."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from loraplex.adapters.selection import Selection
from loraplex.inputs.pictures import Coordinates, Marks, Spans
from loraplex.inputs.prompts import Prompt
from loraplex.inputs.request import Request
from loraplex.models.readouts import Readout
from loraplex.sampling.params import SamplingParams
from loraplex.text.thinking import Thinking
from loraplex.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from loraplex.inputs.grammar import Guide


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has passed every check, with its prompt as tokens. It fits the empty pool."""

    request: Request
    params: SamplingParams  # with max_tokens set
    prompt: list[int]
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    selection: Selection | None
    active_from: int | None  # the first position that gets the adapter's deltas, if any does
    given: Spans = ()  # the embeddings of the pictures' placeholders
    picture_marks: Marks = ()
    coordinates: Coordinates = Coordinates()  # noqa: RUF009
    pictures: tuple[range, ...] = ()  # the stretches whose tokens see each other
    guide: "Guide | None" = None
    # `prompt` begins with this many stand-ins for an adapter's virtual tokens.
    num_virtual: int = 0
    prefix: torch.Tensor | None = None  # their keys and values, if they have no embeddings
    source_length: int = 0  # for an encoder-decoder, all of `prompt` but the decoder's first token
    readout: Readout | None = None  # unless it generates
    read: Prompt | None = None  # as it was tokenised
    thinking: Thinking | None = None  # if it is to be told from the answer

    @property
    def own_prompt(self) -> list[int]:
        """The tokens that the caller gave."""
        return self.prompt[self.num_virtual : self.source_length or None]

    @property
    def num_input_tokens(self) -> int:
        return (self.source_length or len(self.prompt)) - self.num_virtual

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return self.selection.names if self.selection else ()
