"""Applies adapters to any set of rows, for layers whose rows are not simply the step's tokens."""

from collections.abc import Sequence
from functools import cached_property, reduce
from operator import or_

import torch

from loraplex.kernels.batching import build_lora_batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear, LoraBatch, Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature


class Rows:
    """`adapters` has each row's, or None for the base model."""

    def __init__(
        self, kernels: Kernels, pool: Pool, adapters: Sequence[DeviceAdapter | None]
    ) -> None:
        self.kernels, self.pool, self.adapters = kernels, pool, adapters
        self.groups: dict[DeviceAdapter, list[int]] = {}
        for row, adapter in enumerate(adapters):
            if adapter is not None:
                self.groups.setdefault(adapter, []).append(row)
        self.features = features = Feature(reduce(or_, (a.features for a in self.groups), 0))
        self._has_deltas = bool(features & (Feature.PROJECTIONS | Feature.EXPERTS))
        self._is_rescaled = Feature.RESCALED in features

    def linear(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        """x @ W.T + bias, with each row's LoRA, DoRA gain and trained bias."""
        y = self.kernels.project(x, linear, self._lora if self._has_deltas else None, self.pool)
        if self._is_rescaled:
            self.kernels.rescale(y, y, linear.widths, linear.first_target, self._lora, self.pool)
        return y

    @cached_property
    def _lora(self) -> LoraBatch:
        return build_lora_batch(self.groups, self.kernels)
