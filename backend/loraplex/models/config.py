"""What the decoder needs to know of a model, whatever its family."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

# The decoder's four matrix products in a layer, and the projections that each one joins.
PRODUCTS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


class Projection(NamedTuple):
    """A linear module of the checkpoint, which an adapter may target."""

    name: str
    layer: int
    product: str
    in_features: int
    out_features: int
    target: int  # its place in an adapter's table


@dataclass(frozen=True)
class Rope:
    inverse_frequencies: tuple[float, ...]
    magnitude: float  # of the cosines and sines. YaRN raises it


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float
    rope: Rope
    tied_head: bool
    windows: tuple[int | None, ...]  # each layer's sliding window
    biased: frozenset[str] = frozenset()  # the PRODUCTS that have a bias
    qk_norm: bool = False

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def num_targets(self) -> int:
        return self.num_layers * sum(map(len, PRODUCTS.values()))

    def projections(self) -> Iterator[Projection]:
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        shapes = {
            "qkv": (hidden, (queries, keys, keys)),
            "out": (queries, (hidden,)),
            "gate_up": (hidden, (inner, inner)),
            "down": (inner, (hidden,)),
        }
        target = 0
        for layer in range(self.num_layers):
            for product, (in_features, widths) in shapes.items():
                for module, width in zip(PRODUCTS[product], widths, strict=True):
                    name = f"model.layers.{layer}.{module}"
                    yield Projection(name, layer, product, in_features, width, target)
                    target += 1
