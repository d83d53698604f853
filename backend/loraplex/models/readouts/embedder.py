"""Pools hidden states into one vector, as the modules of sentence-transformers do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn import functional

# Each takes [tokens, hidden], and the tokens' places counted from 1.
POOLINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda x, _: x[0],
    "max": lambda x, _: x.amax(0),
    "mean": lambda x, _: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, _: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x, places: places @ x / places.sum(),
    "lasttoken": lambda x, _: x[-1],
}


class Dense(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor
    activate: Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, eq=False)
class Embedder:
    poolings: tuple[str, ...]  # whose results are laid side by side
    width: int  # of the embedding
    stages: Sequence[Dense | None] = ()  # None scales the vector to length 1
    prompts: Mapping[str, str] = field(default_factory=dict)  # text to put first, by name
    default_prompt: str | None = None  # a name
    pools_prompt: bool = True
    max_tokens: int | None = None
    lowers_case: bool = False
    uses_template: bool = False  # a text is a user's message, after its prompt as the system's

    @property
    def num_bytes(self) -> int:
        return sum(stage.weight.nbytes for stage in self.stages if stage)

    def rows(self, prompt: Sequence[int], first: int) -> range:
        """The positions that it reads, of those from `first` on."""
        return range(len(prompt) - 1 if self.poolings == ("lasttoken",) else first, len(prompt))

    def __call__(self, hidden: torch.Tensor, rows: range, dimensions: int | None) -> torch.Tensor:
        places = torch.arange(rows.start + 1.0, rows.stop + 1, device=hidden.device)
        x = torch.cat([POOLINGS[name](hidden, places) for name in self.poolings])
        for stage in self.stages:
            if stage is None:
                x = functional.normalize(x, dim=0)
            else:
                weight, bias = (own.to(x.device, non_blocking=True) for own in stage[:2])
                x = stage.activate(functional.linear(x, weight, bias))
        x = x[: dimensions or self.width]
        # A shortened embedding has length 1 if the whole one does, as with OpenAI.
        return functional.normalize(x, dim=0) if self.stages and self.stages[-1] is None else x
