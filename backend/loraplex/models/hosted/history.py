"""All that is kept of a sequence that runs on a model's own cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from loraplex.kernels.batching import Run
from loraplex.layers.adaptation import DeviceAdapter

Adapters = list[DeviceAdapter | None]


class Sizes(NamedTuple):
    num_bytes: int  # without the layers that keep only a window
    window: int | None
    window_bytes_per_token: int
    prefix_shape: tuple[int, int, int] | None  # see ModelSpec


@dataclass
class History:
    """The sequence's inputs are kept so that it can be computed again. See `Run` for the fields."""

    token_ids: list[int] = field(default_factory=list)
    adapters: Adapters = field(default_factory=list)  # of each token
    embeddings: list[torch.Tensor] = field(default_factory=list)  # in parts
    given: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # by position
    coordinates: list[Sequence[int]] = field(default_factory=list)
    pictures: Sequence[range] = ()
    token_types: Sequence[int] = ()
    source_length: int = 0
    prefix: torch.Tensor | None = None
    cache: Any = None  # of all those tokens, or None
    encoded: Any = None  # an encoder-decoder's source, once there is a cache

    def extend(self, runs: Sequence[Run[DeviceAdapter]], embeddings: torch.Tensor) -> None:
        for run in runs:
            self.token_ids += run.token_ids
            self.adapters += [run.adapter] * len(run.token_ids)
            self.given += [(run.start + index, rows) for index, rows in run.given]
            self.coordinates += run.coordinates
            self.pictures, self.token_types = run.pictures, run.token_types
            self.source_length, self.prefix = run.source_length, run.prefix
        self.embeddings.append(embeddings)

    def cut(self, length: int) -> None:
        """Forgets the later steps, as when one has failed and is run again."""
        if length < len(self.token_ids):
            del self.token_ids[length:], self.adapters[length:], self.coordinates[length:]
            self.given = [(position, rows) for position, rows in self.given if position < length]
            self.embeddings, self.cache = [torch.cat(self.embeddings)[:length]], None

    def measure(self) -> Sizes:
        layers = getattr(getattr(self.cache, "self_attention_cache", self.cache), "layers", ())
        shapes = {_prefix_shape(layer) for layer in layers}
        heads = shapes.pop() if len(shapes) == 1 else None
        sliding = [
            layer
            for layer in layers
            if getattr(layer, "is_sliding", False) and torch.is_tensor(getattr(layer, "keys", None))
        ]
        windowed = [x for layer in sliding for x in (layer.keys, layer.values) if x.numel()]
        others = _tensors([self.embeddings, self.cache, self.encoded], set(map(id, windowed)))
        return Sizes(
            sum(tensor.nbytes for tensor in others),
            max((layer.sliding_window for layer in sliding), default=None),
            sum(tensor.nbytes // tensor.shape[-2] for tensor in windowed),
            heads and (len(layers), *heads),
        )


def _prefix_shape(layer: Any) -> tuple[int, int] | None:
    is_plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.keys is not None
    if not is_plain or layer.keys.ndim != 4 or layer.keys.shape != layer.values.shape:
        return None
    return layer.keys.shape[1], layer.keys.shape[3]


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
