"""A request as the engine gets it from the intake."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from loraplex.adapters.selection import Selection
from loraplex.inputs.pictures import Coordinates, Marks, Spans
from loraplex.inputs.request import Request
from loraplex.sampling.params import SamplingParams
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

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return self.selection.names if self.selection else ()
