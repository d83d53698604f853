"""Which part of each module a rank holds, under tensor parallelism.

Each module's `Split` says how it is divided. A matrix that is split by its outputs gives a rank
whole heads, or its own part of the MLP. The matrix after it is split by its inputs, and the ranks'
partial results are summed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from loraplex.kernels.tiling import LoraWeights
from loraplex.layers.modules import Module

_ALL = slice(None)


class Shard(NamedTuple):
    """One rank's place among `size` ranks."""

    rank: int = 0
    size: int = 1

    def span(self, length: int, unit: int = 1) -> slice:
        """This rank's features, in whole units. With fewer units than ranks, as happens with KV
        heads, neighbouring ranks keep copies of the same unit."""
        units = length // unit
        first = units * self.rank // self.size
        end = max(first + 1, units * (self.rank + 1) // self.size)
        return slice(first * unit, end * unit)

    def count(self, length: int) -> int:
        """How many of that many heads or features this rank holds."""
        span = self.span(length)
        return span.stop - span.start

    def cuts(self, module: Module) -> Iterator[tuple[slice, slice]]:
        """For each slice of the module, this rank's rows and columns of its [out, in] matrix."""
        start = 0
        for width in module.widths:
            outputs, inputs = self._cut(module, width)
            first, end, _ = outputs.indices(width)
            yield slice(start + first, start + end), inputs
            start += width

    def cut_bias(self, module: Module, bias: torch.Tensor) -> list[torch.Tensor]:
        """This rank's part of each slice."""
        return [self._cut_constant(module, part) for part in bias.split(list(module.widths))]

    def cut_lora(self, module: Module, lora: LoraWeights) -> LoraWeights:
        """Cuts one slice's B or A as the base is cut, so that the delta needs no sum of its own."""
        if self.size == 1:  # slicing hundreds of tensors would add a tenth to an adapter's load
            return lora
        outputs, inputs = self._cut(module, len(lora.b))
        bias = None if lora.bias is None else self._cut_constant(module, lora.bias)
        return LoraWeights(lora.a[:, inputs], lora.b[outputs], lora.scale, bias)

    def cut_affine(self, module: Module, affine: torch.Tensor) -> torch.Tensor:
        """Cuts one slice's gain and shift. A gain distributes over the sum of partial results."""
        gain, shift = affine
        outputs, _ = self._cut(module, len(gain))
        return torch.stack([gain[outputs], self._cut_constant(module, shift)])

    def _cut_constant(self, module: Module, vector: torch.Tensor) -> torch.Tensor:
        """Only the first rank adds a constant to a partial result. The others get zeros rather
        than nothing, so that every rank launches the same kernels and captures the same graphs."""
        if self.rank and module.split.axis == "inputs":
            return torch.zeros_like(vector)
        return vector[self._cut(module, len(vector))[0]]

    def _cut(self, module: Module, width: int) -> tuple[slice, slice]:
        """The outputs and inputs that this rank holds of a slice with `width` outputs."""
        axis, unit, _ = module.split
        outputs = self.span(width, unit) if axis == "outputs" else _ALL
        return outputs, self.span(module.in_features, unit) if axis == "inputs" else _ALL


class Group:
    """The ranks that compute a step together. This base class is one rank alone."""

    size = 1
    can_capture = True  # whether a CUDA graph may hold its sums

    def meet(self) -> None:
        """Waits for every rank to get here. No sum is possible before the first call."""

    def gather(self, x: torch.Tensor, columns: slice, width: int) -> torch.Tensor:
        """Lays every rank's `columns` side by side."""
        whole = x.new_zeros(len(x), width)
        whole[:, columns] = x
        return self.sum(whole)

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """Overwrites `x` with the sum of every rank's, and returns it."""
        return x

    def sum_on_first(self, x: torch.Tensor) -> torch.Tensor:
        """As `sum`, but only the first rank's result has any meaning."""
        return x
