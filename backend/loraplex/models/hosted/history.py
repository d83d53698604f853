"""All that is kept of a sequence that runs on a model's own cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from loraplex.kernels.batching import Run
from loraplex.layers.adaptation import DeviceAdapter

Adapters = list[DeviceAdapter | None]


class Sizes(NamedTuple):
    num_bytes: int  # without the layers that keep only a window
    window: int | None
    window_bytes_per_token: int


@dataclass
class History:
    """The sequence's inputs are kept so that it can be computed again. See `Run` for the fields."""

    token_ids: list[int] = field(default_factory=list)
    adapters: Adapters = field(default_factory=list)  # of each token
    embeddings: list[torch.Tensor] = field(default_factory=list)  # in parts
    given: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # by position
    coordinates: list[Sequence[int]] = field(default_factory=list)
    pictures: Sequence[range] = ()
    cache: Any = None  # of all those tokens, or None

    def extend(self, runs: Sequence[Run[DeviceAdapter]], embeddings: torch.Tensor) -> None:
        for run in runs:
            self.token_ids += run.token_ids
            self.adapters += [run.adapter] * len(run.token_ids)
            self.given += [(run.start + index, rows) for index, rows in run.given]
            self.coordinates += run.coordinates
            self.pictures = run.pictures
        self.embeddings.append(embeddings)

    def cut(self, length: int) -> None:
        """Forgets the later steps, as when one has failed and is run again."""
        if length < len(self.token_ids):
            del self.token_ids[length:], self.adapters[length:], self.coordinates[length:]
            self.given = [(position, rows) for position, rows in self.given if position < length]
            self.embeddings, self.cache = [torch.cat(self.embeddings)[:length]], None

    def measure(self) -> Sizes:
        sliding = [
            layer
            for layer in getattr(self.cache, "layers", ())
            if getattr(layer, "is_sliding", False) and torch.is_tensor(getattr(layer, "keys", None))
        ]
        windowed = [x for layer in sliding for x in (layer.keys, layer.values) if x.numel()]
        others = _tensors([self.embeddings, self.cache], set(map(id, windowed)))
        return Sizes(
            sum(tensor.nbytes for tensor in others),
            max((layer.sliding_window for layer in sliding), default=None),
            sum(tensor.nbytes // tensor.shape[-2] for tensor in windowed),
        )


def _tensors(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    """Every tensor that a cache holds, whatever its class."""
    if id(value) in seen or isinstance(value, torch.nn.Module | type):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
        return
    items = [*value.values()] if isinstance(value, Mapping) else value
    members = items if isinstance(items, list | tuple) else ()
    for member in (*members, *getattr(value, "__dict__", {}).values()):
        yield from _tensors(member, seen)
