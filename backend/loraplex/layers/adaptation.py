"""All that an adapter changes in the decoder: on the host, and then on the device."""

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch

from loraplex.kernels.layout import Pool
from loraplex.kernels.tiling import Copying, PlacedAdapter, TiledAdapter, mix


class Feature(enum.IntFlag):
    """Work that a step does only if one of its adapters calls for it."""

    PROJECTIONS = enum.auto()  # deltas in the layers
    RESCALED = enum.auto()  # DoRA, or trained biases
    INPUT_GAINS = enum.auto()  # IA3's, on the inputs of feed-forward modules
    NORMS = enum.auto()
    QK_NORMS = enum.auto()
    EXPERTS = enum.auto()  # deltas in a mixture's experts
    TORCH_MODULES = enum.auto()  # other parameters for a hosted model's norms or routers
    HEAD = enum.auto()  # a delta or DoRA on the head


class EmbeddingDelta(NamedTuple):
    """row = (row + scale * a[token] @ b) * gain, in fp32"""

    a: torch.Tensor  # [vocabulary, rank]
    b: torch.Tensor  # [rank, hidden]
    scale: float
    gain: torch.Tensor | None = None


class ParameterEdit(NamedTuple):
    """A value for a parameter of a module that torch runs, or a change to add to the base's."""

    tensor: torch.Tensor
    is_delta: bool


ParameterEdits = Mapping[str, Mapping[str, ParameterEdit]]  # by module, and then by parameter


@dataclass(frozen=True)
class TableEdit:
    """Changes to the embedding or the head that are made row by row, outside the pages."""

    weight: torch.Tensor | None = None  # packed, in place of the base's
    token_ids: torch.Tensor | None = None  # sorted
    rows: torch.Tensor | None = None  # in place of those tokens' rows
    deltas: tuple[EmbeddingDelta, ...] = ()
    gain: torch.Tensor | None = None  # on the logits, where `weight` is a normed head
    bias: torch.Tensor | None = None  # of a head that has its own `weight`

    def tensors(self) -> Iterator[torch.Tensor]:
        values: list[Any] = [self.weight, self.token_ids, self.rows, self.gain, self.bias]
        values += [value for delta in self.deltas for value in delta]
        return (value for value in values if isinstance(value, torch.Tensor))

    def moved(self, copies: dict[int, torch.Tensor]) -> "TableEdit":
        """With each tensor swapped for its copy, by id."""

        def swap(value: Any) -> Any:
            return copies.get(id(value), value)

        deltas = tuple(EmbeddingDelta(*map(swap, delta)) for delta in self.deltas)
        return TableEdit(
            swap(self.weight),
            swap(self.token_ids),
            swap(self.rows),
            deltas,
            swap(self.gain),
            swap(self.bias),
        )


@dataclass(frozen=True, eq=False)
class Adaptation:
    """In host memory. It shares nothing with the files that it was read from."""

    tiled: TiledAdapter
    features: Feature
    vocab_size: int
    embedding: TableEdit | None = None
    head: TableEdit | None = None
    parameters: ParameterEdits = field(default_factory=dict)
    least_pages: int = 0  # another rank's shard may need more than this one

    @property
    def num_pages(self) -> int:
        """What lives outside the pages takes its share of them all the same."""
        outside = sum(tensor.nbytes for tensor in self._outside().values())
        return max(self.least_pages, len(self.tiled.pages) + -(-outside // self.tiled.page_bytes))

    @property
    def num_bytes(self) -> int:
        return self.num_pages * self.tiled.page_bytes

    def place(
        self, pool: Pool, page_ids: Sequence[int], copying: Copying = nullcontext
    ) -> "DeviceAdapter":
        placed = self.tiled.place(pool, page_ids[: len(self.tiled.pages)], copying)
        copies = {key: tensor.to(pool.pages.device) for key, tensor in self._outside().items()}
        embedding, head = (edit and edit.moved(copies) for edit in (self.embedding, self.head))
        parameters = {
            name: {key: edit._replace(tensor=copies[id(edit.tensor)]) for key, edit in own.items()}
            for name, own in self.parameters.items()
        }
        return DeviceAdapter(placed, self.features, self.vocab_size, embedding, head, parameters)

    def _outside(self) -> dict[int, torch.Tensor]:
        """By id, because a tied embedding and head share their tensors."""
        edits = filter(None, (self.embedding, self.head))
        tensors = [tensor for edit in edits for tensor in edit.tensors()]
        tensors += [edit.tensor for own in self.parameters.values() for edit in own.values()]
        return {id(tensor): tensor for tensor in tensors}


@dataclass(frozen=True, eq=False)
class DeviceAdapter:
    placed: PlacedAdapter
    features: Feature
    vocab_size: int
    embedding: TableEdit | None = None
    head: TableEdit | None = None
    parameters: ParameterEdits = field(default_factory=dict)


def features_of(adapters: Iterable[DeviceAdapter]) -> Feature:
    """The work that they need in the layers. The LM head is not among those."""
    return Feature(reduce(or_, {adapter.features for adapter in adapters}, 0)) & ~Feature.HEAD


def mix_adapters(terms: Sequence[tuple[DeviceAdapter, float]]) -> DeviceAdapter:
    """The weighted sum of the deltas. Whatever else is changed is changed as in the first."""
    first = terms[0][0]
    features, deltas = Feature(0), []
    for part, weight in terms:
        features |= part.features
        if part.embedding:
            deltas += [d._replace(scale=d.scale * weight) for d in part.embedding.deltas]
    embedding = first.embedding
    if deltas:
        embedding = replace(embedding or TableEdit(), deltas=tuple(deltas))
    placed = mix([(part.placed, weight) for part, weight in terms])
    return replace(first, placed=placed, features=features, embedding=embedding)
