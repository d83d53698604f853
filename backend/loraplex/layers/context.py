"""What every layer gets during a forward pass: the step's tables, and operations that apply each
row's own adapter."""

from collections.abc import Hashable, Mapping
from functools import reduce
from operator import or_

import torch

from loraplex.kernels.batching import Batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear, Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature
from loraplex.layers.norm import NormLayer


def features_of(batch: Batch[DeviceAdapter]) -> Feature:
    """The work that the batch's adapters need in the layers. The LM head is not among those."""
    return Feature(reduce(or_, {adapter.features for adapter in batch.groups}, 0)) & ~Feature.HEAD


class ForwardContext:
    """One step, as the layers see it. A layer may branch on `features`, and on nothing else here,
    because a step is replayed for any later batch with the same features."""

    def __init__(
        self,
        kernels: Kernels,
        batch: Batch[DeviceAdapter],
        token_inputs: Mapping[Hashable, torch.Tensor],
        pool: Pool,
    ) -> None:
        self.kernels = kernels
        self.features = features = features_of(batch)
        self.attention = batch.attention
        self.token_inputs = token_inputs  # see Replayable.token_inputs
        self.pool = pool
        # The table of adapted rows, for each kind of work that this step has to do.
        self._deltas, self._rescaled, self._norms, self._qk_norms = (
            batch.lora if feature in features else None
            for feature in (Feature.PROJECTIONS, Feature.RESCALED, Feature.NORMS, Feature.QK_NORMS)
        )

    def linear(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        """x @ W.T + bias, with each row's LoRA, DoRA gain and trained bias."""
        y = self.kernels.project(x, linear, self._deltas, self.pool)
        if self._rescaled:
            self.kernels.rescale(
                y, y, linear.widths, linear.first_target, self._rescaled, self.pool
            )
        return y

    def add_norm(
        self, x: torch.Tensor, update: torch.Tensor | None, norm: NormLayer
    ) -> torch.Tensor:
        """Adds `update` to `x` in place. Returns the sum, normed with each row's own weights."""
        y = self.kernels.add_norm(x, update, norm.base)
        if self._norms:
            unweighted = self.kernels.add_norm(x, None, norm.unweighted)
            self.kernels.rescale(
                y, unweighted, (norm.width,), norm.base.target, self._norms, self.pool
            )
        return y

    def reweigh_heads(
        self, qkv: torch.Tensor, unweighted: torch.Tensor, widths: tuple[int, ...], target: int
    ) -> None:
        """Overwrites q and k in the rows whose adapters have their own q and k norm weights."""
        if self._qk_norms:
            self.kernels.rescale(qkv, unweighted, widths, target, self._qk_norms, self.pool)
