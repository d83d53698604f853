"""Applies adapters to any set of rows, for layers whose rows are not simply the step's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from loraplex.kernels.batching import build_lora_batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear, LoraBatch, Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature, features_of

_PLAIN = Feature(0)


@dataclass(frozen=True)
class Rows:
    kernels: Kernels
    pool: Pool
    features: Feature = _PLAIN
    lora: LoraBatch | None = None

    @classmethod
    def of(cls, kernels: Kernels, pool: Pool, adapters: Sequence[DeviceAdapter | None]) -> Self:
        """`adapters` has each row's, or None for the base model."""
        groups: dict[DeviceAdapter, list[int]] = {}
        for row, adapter in enumerate(adapters):
            if adapter is not None:
                groups.setdefault(adapter, []).append(row)
        lora = build_lora_batch(groups, len(adapters), kernels) if groups else None
        return cls(kernels, pool, features_of(groups), lora)

    def linear(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        """x @ W.T + bias, with each row's LoRA, DoRA gain and trained bias."""
        if self.lora and Feature.INPUT_GAINS in self.features and linear.input_target is not None:
            x = x.clone()  # which other modules may read too
            self.kernels.rescale(
                x, x, (linear.in_features,), linear.input_target, self.lora, self.pool
            )
        deltas = self.lora if Feature.PROJECTIONS in self.features else None
        y = self.kernels.project(x, linear, deltas, self.pool)
        if self.lora and Feature.RESCALED in self.features:
            self.kernels.rescale(y, y, linear.widths, linear.first_target, self.lora, self.pool)
        return y
