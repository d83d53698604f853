"""The blocks that a native family's layers are made of.

A block is a description without weights. It declares its modules and its cache, and loads the layer
that computes it. The decoder puts the norms and the residual connection around that layer.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from loraplex.kernels import layout
from loraplex.layers.attention import AttentionLayer
from loraplex.layers.context import ForwardContext
from loraplex.layers.mlp import MlpLayer
from loraplex.layers.modules import Kind, Module, Split
from loraplex.layers.rope import Rope
from loraplex.models.protocol import WeightLoader
from loraplex.models.spec import CacheSpec, PagedKV

# By the name of their role in the block. The modules of one role are loaded as one tensor.
Roles = Mapping[str, Sequence[Module]]
Slots = Iterator[layout.CacheSlot]  # a block with a paged cache takes the next


class Layer(Protocol):
    def forward(self, context: ForwardContext, x: torch.Tensor) -> torch.Tensor:
        """From the normed [tokens, hidden] to this rank's part of the residual's update."""


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """Every name is a module's path within a layer."""

    norm: str  # before the block
    post_norm: str | None = None  # on the block's result

    @property
    def cache(self) -> CacheSpec:
        return None

    @abstractmethod
    def modules(self, hidden_size: int) -> Roles:
        """Without the norms around the block."""

    @abstractmethod
    def load(self, loader: WeightLoader, roles: Roles, eps: float, slots: Slots) -> Layer:
        """`roles` are its `modules`, now with their full names and their targets."""


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    qkv: tuple[str, ...]  # three modules, or one fused module
    out: str
    qk_norms: tuple[str, ...] = ()  # RMS norms on each query and key head, before RoPE
    qkv_bias: bool = False
    out_bias: bool = False
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    window: int | None = None
    cap: float | None = None  # a score s becomes cap * tanh(s / cap)
    alibi: tuple[float, ...] = ()  # each head's slope

    @property
    def cache(self) -> PagedKV:
        heads = (self.num_heads, self.num_kv_heads, self.head_dim)
        return PagedKV(*heads, self.window, bool(self.alibi))

    def modules(self, hidden_size: int) -> Roles:
        dim = self.head_dim
        queries, keys = self.num_heads * dim, self.num_kv_heads * dim
        by_head, summed = Split("outputs", dim), Split("inputs", dim)
        qkv = _slices(
            self.qkv, "linear", hidden_size, (queries, keys, keys), by_head, self.qkv_bias
        )
        out = [Module(self.out, "linear", queries, (hidden_size,), summed, self.out_bias)]
        if not self.qk_norms:
            return {"qkv": qkv, "out": out}
        norms = _slices(self.qk_norms, "head_norm", dim, (queries, keys), by_head, has_bias=False)
        return {"qkv": qkv, "out": out, "qk_norm": norms}

    def load(self, loader: WeightLoader, roles: Roles, eps: float, slots: Slots) -> Layer:
        slopes = None
        if self.alibi:
            own = self.alibi[loader.shard.span(self.num_heads)]
            slopes = torch.tensor(own, device=loader.kernels.device)
        return AttentionLayer(
            qkv=loader.linear(roles["qkv"]),
            out=loader.linear(roles["out"]),
            qk_norm=loader.norm(roles["qk_norm"], eps) if self.qk_norms else None,
            rope=self.rope,
            scoring=layout.Attention(self.scale, self.window, self.cap, slopes),
            slot=next(slots),
        )


@dataclass(frozen=True, kw_only=True)
class Mlp(Block):
    up: tuple[str, ...]  # if the activation is gated: the gate and the up module, or one fused
    down: str
    bias: bool = False
    size: int
    activation: layout.Activation = layout.SILU

    def modules(self, hidden_size: int) -> Roles:
        widths = (self.size,) * (1 + self.activation.gated)
        up = _slices(self.up, "linear", hidden_size, widths, Split("outputs"), self.bias)
        down = Module(self.down, "linear", self.size, (hidden_size,), Split("inputs"), self.bias)
        return {"up": up, "down": [down]}

    def load(self, loader: WeightLoader, roles: Roles, eps: float, slots: Slots) -> Layer:
        return MlpLayer(loader.linear(roles["up"]), loader.linear(roles["down"]), self.activation)


def _slices(
    names: Sequence[str],
    kind: Kind,
    in_features: int,
    widths: tuple[int, ...],
    split: Split,
    has_bias: bool,
) -> list[Module]:
    """A module for each slice or, given one name, one fused module for all of them."""
    shares = [widths] if len(names) == 1 else [(width,) for width in widths]
    pairs = zip(names, shares, strict=True)
    return [Module(name, kind, in_features, share, split, has_bias) for name, share in pairs]
