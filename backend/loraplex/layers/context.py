"""What every layer gets during a forward pass: the step's tables, and operations that apply each
row's own adapter."""

from collections.abc import Hashable, Mapping

import torch

from loraplex.kernels.batching import Batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Attention, CacheSlot, Linear, Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature, features_of
from loraplex.layers.norm import NormLayer
from loraplex.layers.rows import Rows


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
        self.features = features = features_of(batch.groups)
        self.rows = Rows(kernels, pool, features, batch.lora)
        self.attention = batch.attention
        self.token_inputs = token_inputs  # see Replayable.token_inputs
        self.pool = pool
        # The table of adapted rows, for each kind of work that this step has to do.
        self._norms = batch.lora if Feature.NORMS in features else None
        self._qk_norms = batch.lora if Feature.QK_NORMS in features else None

    def linear(self, x: torch.Tensor, linear: Linear, *, for_next: bool = False) -> torch.Tensor:
        """See `Kernels.project_for_next`."""
        if for_next and self.features == Feature.PROJECTIONS:
            return self.kernels.project_for_next(x, linear, self.rows.lora, self.pool)
        return self.rows.linear(x, linear)

    def attend(
        self,
        qkv: torch.Tensor,
        angles: torch.Tensor,
        slot: CacheSlot,
        scoring: Attention,
        qk_norm: torch.Tensor | None = None,
        eps: float = 0.0,
    ) -> torch.Tensor:
        """`Kernels.rotate_and_store`, and then `Kernels.attention`."""
        kv, tokens = self.pool.kv[slot.layer], self.attention.of(slot.group)
        queries = self.kernels.rotate_and_store(qkv, angles, qk_norm, eps, kv, tokens)
        return self.kernels.attention(queries, kv, tokens, scoring)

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
