"""Self-attention over the paged KV cache."""

from dataclasses import dataclass

import torch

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
        qkv, norm = context.linear(x, self.qkv), self.qk_norm
        if norm and Feature.QK_NORMS in context.features:
            # The RoPE kernel can apply only the base's weights, so norm the heads before it.
            unweighted = self._norm_heads(qkv, norm)
            context.reweigh_heads(qkv, unweighted, self.qkv.widths[:2], norm.target)
            norm = None
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        angles = context.token_inputs[self.rope]
        x = context.attend(qkv, angles, self.slot, self.scoring, weight, eps)
        return context.linear(x, self.out)

    def _norm_heads(self, qkv: torch.Tensor, norm: Norm) -> torch.Tensor:
        """Norms q's and k's heads in place by the base's weights. Returns them before weighting."""
        head_dim = norm.weight.shape[1]
        num_heads, num_kv_heads, _ = (width // head_dim for width in self.qkv.widths)
        heads = qkv.unflatten(1, (-1, head_dim))
        unweighted = torch.rms_norm(heads.float(), (head_dim,), eps=norm.eps)
        queries, keys = slice(num_heads), slice(num_heads, -num_kv_heads)
        heads[:, queries] = unweighted[:, queries] * norm.weight[0]
        heads[:, keys] = unweighted[:, keys] * norm.weight[1]
        return unweighted.to(qkv.dtype).flatten(1)
