"""Which part of each matrix a rank holds, under tensor parallelism.

q/k/v and gate/up are split by their outputs, so a rank has whole heads and its own part of the
MLP. The products after them are split by their inputs, and their partial results are summed.
The embedding and the head are split along the hidden size rather than the vocabulary: they then
follow the same two rules, whatever an adapter does to the vocabulary.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch

from loraplex.kernels.layout import PageShape
from loraplex.kernels.tiling import LoraWeights
from loraplex.models.config import ModelConfig, Module
from loraplex.runtime.errors import InvalidArgumentError

_ALL = slice(None)


class _Cut(NamedTuple):
    """A rank's part of one target."""

    outputs: slice = _ALL
    inputs: slice = _ALL


@dataclass(frozen=True)
class Shard:
    model: ModelConfig  # the whole of it
    rank: int = 0
    size: int = 1

    def __post_init__(self) -> None:
        heads, kv_heads = self.model.num_heads, self.model.num_kv_heads
        counts = [
            n for n in range(1, heads + 1) if not heads % n and not (kv_heads % n and n % kv_heads)
        ]
        if self.size not in counts:
            raise InvalidArgumentError(
                f"tensor_parallel is {self.size}, which cannot divide this model's {heads} "
                f"attention heads and {kv_heads} KV heads. It may be {', '.join(map(str, counts))}"
            )

    @cached_property
    def config(self) -> ModelConfig:
        """The model as this rank's layers see it."""
        model, inner = self.model, self._span(self.model.intermediate_size)
        return replace(
            model,
            num_heads=model.num_heads // self.size,
            num_kv_heads=max(1, model.num_kv_heads // self.size),
            intermediate_size=inner.stop - inner.start,
            alibi=model.alibi[self._span(model.num_heads)],
        )

    @cached_property
    def hidden(self) -> slice:
        """Its columns of the embedding and the head."""
        return self._span(self.model.hidden_size)

    def page(self, dtype: torch.dtype) -> PageShape:
        config = self.config
        return PageShape(config.num_layers, config.num_kv_heads, config.head_dim, dtype)

    def cut_weight(self, module: Module, weight: torch.Tensor) -> list[torch.Tensor]:
        """A view for each slice of an [out, in] matrix. A fused one's are each split alone."""
        slices = enumerate(weight.split(list(module.widths)), module.target)
        return [part[self._cuts[target]] for target, part in slices]

    def cut_bias(self, module: Module, bias: torch.Tensor) -> list[torch.Tensor]:
        slices = enumerate(bias.split(list(module.widths)), module.target)
        return [self._cut_constant(target, part) for target, part in slices]

    def cut_lora(self, target: int, lora: LoraWeights) -> LoraWeights:
        """Splits B or A as the base is split, so that the delta needs no sum of its own."""
        if self.size == 1:  # slicing hundreds of tensors would add a tenth to an adapter's load
            return lora
        outputs, inputs = self._cuts[target]
        bias = None if lora.bias is None else self._cut_constant(target, lora.bias)
        return LoraWeights(lora.a[:, inputs], lora.b[outputs], lora.scale, bias)

    def cut_affine(self, target: int, affine: torch.Tensor) -> torch.Tensor:
        """A gain may scale each partial result, since it distributes over their sum."""
        gain, shift = affine
        return torch.stack([gain[self._cuts[target].outputs], self._cut_constant(target, shift)])

    def _cut_constant(self, target: int, vector: torch.Tensor) -> torch.Tensor:
        """Only the first rank adds it to a partial result. The others get zeros rather than
        nothing, so that every rank launches the same kernels and captures the same graphs."""
        outputs, inputs = self._cuts[target]
        return torch.zeros_like(vector) if self.rank and inputs != _ALL else vector[outputs]

    def _span(self, length: int) -> slice:
        return slice(length * self.rank // self.size, length * (self.rank + 1) // self.size)

    @cached_property
    def _cuts(self) -> list[_Cut]:
        """By target."""
        model, dim = self.model, self.model.head_dim
        queries, inner = self._span(model.num_heads * dim), self._span(model.intermediate_size)
        # With fewer KV heads than ranks, neighbouring ranks keep copies of the same one.
        first = model.num_kv_heads * self.rank // self.size
        keys = slice(first * dim, (first + self.config.num_kv_heads) * dim)
        by_role = {
            "qkv": [_Cut(queries), _Cut(keys), _Cut(keys)],
            "qk_norm": [_Cut(queries), _Cut(keys)],
            "out": [_Cut(inputs=queries)],
            "gate_up": [_Cut(inner)] * (1 + model.activation.gated),
            "down": [_Cut(inputs=inner)],
            "embedding": [_Cut(self.hidden)],
            "head": [_Cut(inputs=self.hidden)],
        }
        roles = groupby(model.modules, lambda module: (module.layer, module.role))
        return [cut for (_, role), _ in roles for cut in by_role.get(role, [_Cut()])]


class Group:
    """The ranks that compute a step together. This one is a rank alone, with nothing to add."""

    size = 1
    can_capture = True  # whether a CUDA graph may hold its sums

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """Overwrites `x` with the sum of every rank's, and returns it."""
        return x

    def sum_on_first(self, x: torch.Tensor) -> torch.Tensor:
        """As `sum`, but only the first rank's result has any meaning."""
        return x
