"""Self-attention over the paged KV cache."""

from dataclasses import dataclass

import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Attention, CacheSlot, Linear, Norm
from loraplex.layers.adaptation import Feature
from loraplex.layers.context import ForwardContext
from loraplex.layers.rope import Rope


@dataclass(frozen=True)
class AttentionLayer:
    qkv: Linear
    out: Linear
    qk_norm: Norm | None  # its weight is [2, head_dim]: the queries' and the keys'
    rope: Rope
    scoring: Attention
    slot: CacheSlot

    def forward(self, context: ForwardContext, x: torch.Tensor) -> torch.Tensor:
        """Writes the step's keys and values into the pool. Returns this rank's partial result."""
        qkv, norm = context.linear(x, self.qkv, for_next=True), self.qk_norm
        if norm and Feature.QK_NORMS in context.features:
            # The RoPE kernel can apply only the base's weights, so norm the heads before it.
            unweighted = self._norm_heads(context.kernels, qkv, norm)
            context.reweigh_heads(qkv, unweighted, self.qkv.widths[:2], norm.target)
            norm = None
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        angles = context.token_inputs[self.rope]
        x = context.attend(qkv, angles, self.slot, self.scoring, weight, eps)
        return context.linear(x, self.out, for_next=True)

    def _norm_heads(self, kernels: Kernels, qkv: torch.Tensor, norm: Norm) -> torch.Tensor:
        """Norms q's and k's heads in place by the base's weights. Returns them before weighting.

        A kernel does it, so that other adapters' rows round as they do in any other step.
        """

        def normed(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            rows = x.clone(memory_format=torch.contiguous_format).view(-1, len(weight))
            return kernels.add_norm(rows, None, Norm(weight.clone(), None, norm.eps)).view(x.shape)

        unweighted = normed(qkv, torch.ones_like(norm.weight[0]))
        for own, weight in zip(qkv.split(list(self.qkv.widths), 1), norm.weight, strict=False):
            own.copy_(normed(own, weight))
        return unweighted
