"""What the decoder needs to know of a model, whatever its family."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from loraplex.kernels.layout import MAX_GROUP_SIZE, MAX_HEAD_DIM, SILU, Activation, Attention
from loraplex.runtime.errors import InvalidArgumentError

# The decoder's four matrix products in a layer.
PRODUCTS = ("qkv", "out", "gate_up", "down")
# What PEFT, DDP and each version of transformers put in front of a module's name.
_WRAPPERS = re.compile(r"^((base_model|model|module|language_model|text_model|transformer)\.)+")


def bare_name(name: str) -> str:
    """The same for every spelling of a module or a parameter."""
    return _WRAPPERS.sub("", name).replace("vision_tower.vision_model.", "vision_tower.")


@dataclass(frozen=True)
class Names:
    """What the checkpoint calls the modules that fill each of the decoder's roles.

    A product of several slices has one module for each, or one fused module for all.
    """

    prefix: str  # of all but the head
    layer: str
    in_layer: Mapping[str, tuple[str, ...]]
    embedding: str
    final_norm: str
    default_targets: tuple[str, ...]  # PEFT's, where a config has no target_modules
    positions: str | None = None  # a learned position embedding
    transposed: bool = False  # a layer's matrices are stored as [in, out], as Conv1D has them


class Module(NamedTuple):
    """A module of the checkpoint, which an adapter may change."""

    name: str
    layer: int | None
    role: str
    in_features: int  # the length of a norm's weight
    widths: tuple[int, ...]  # of the slices of its output
    target: int  # its first slice's place in an adapter's table

    @property
    def out_features(self) -> int:
        return sum(self.widths)

    @property
    def is_norm(self) -> bool:
        return self.role.endswith("norm")


class VisionModule(NamedTuple):
    """A module of a vision tower or its connector, or a parameter that stands alone there."""

    name: str
    is_linear: bool
    shapes: Mapping[str, tuple[int, ...]]  # of its "weight" and "bias", or of "" if it is alone
    role: str = "vision"

    def parameter(self, kind: str) -> str:
        return f"{self.name}.{kind}" if kind else self.name


AnyModule = Module | VisionModule


@dataclass(frozen=True)
class Vision:
    config: dict[str, Any]  # transformers', of the whole model
    text_module: str  # what that model calls its language model
    modules: tuple[VisionModule, ...]


@dataclass(frozen=True, eq=False)
class Rope:
    inverse_frequencies: tuple[float, ...]  # all zero for a model without RoPE
    magnitude: float = 1.0  # of the cosines and sines. YaRN raises it


class LayerForm(NamedTuple):
    attention: Attention
    rope: Rope


@dataclass(frozen=True)
class ModelConfig:
    family: str
    names: Names
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layers: tuple[LayerForm, ...]
    context_length: int
    norm_eps: float
    tied_head: bool
    biased: frozenset[str] = frozenset()  # the PRODUCTS that have a bias
    activation: Activation = SILU
    layer_norm: bool = False  # rather than RMS norm
    norm_offset: float = 0.0  # added to every norm's stored weight
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    alibi: tuple[float, ...] = ()  # each head's slope
    normed_head: bool = False  # each row of the head counts as if it had length 1
    vision: Vision | None = None

    def __post_init__(self) -> None:
        if self.head_dim > MAX_HEAD_DIM or self.head_dim % 2:
            raise InvalidArgumentError(
                f"the model's head_dim is {self.head_dim}: it must be even, up to {MAX_HEAD_DIM}"
            )
        if self.num_heads % self.num_kv_heads or self.group_size > MAX_GROUP_SIZE:
            raise InvalidArgumentError(
                f"the model's num_attention_heads ({self.num_heads}) must be 1 to "
                f"{MAX_GROUP_SIZE} times its num_key_value_heads ({self.num_kv_heads})"
            )

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def num_targets(self) -> int:
        return self.head.target + 1

    @property
    def embedding(self) -> Module:
        return self.modules[-2]

    @property
    def head(self) -> Module:
        return self.modules[-1]

    @property
    def vision_modules(self) -> tuple[VisionModule, ...]:
        return self.vision.modules if self.vision else ()

    def has_bias(self, module: Module) -> bool:
        return self.layer_norm if module.is_norm else module.role in self.biased

    @cached_property
    def projections(self) -> tuple[Module, ...]:
        return tuple(module for module in self.modules if module.role in PRODUCTS)

    @cached_property
    def modules(self) -> tuple[Module, ...]:
        """Layer by layer, then the final norm, the embedding and the head."""
        names, hidden, inner = self.names, self.hidden_size, self.intermediate_size
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        shapes: dict[str, tuple[int, tuple[int, ...]]] = {
            "qkv": (hidden, (queries, keys, keys)),
            "qk_norm": (self.head_dim, (queries, keys)),
            "out": (queries, (hidden,)),
            "gate_up": (hidden, (inner,) * (1 + self.activation.gated)),
            "down": (inner, (hidden,)),
            "embedding": (self.vocab_size, (hidden,)),
            "head": (hidden, (self.vocab_size,)),
        }
        modules: list[Module] = []

        def add(layer: int | None, role: str, paths: list[str]) -> None:
            in_features, widths = shapes.get(role, (hidden, (hidden,)))
            shares = [widths] if len(paths) == 1 else [(width,) for width in widths]
            for path, share in zip(paths, shares, strict=True):
                target = modules[-1].target + len(modules[-1].widths) if modules else 0
                modules.append(Module(path, layer, role, in_features, share, target))

        for layer in range(self.num_layers):
            for role, paths in names.in_layer.items():
                add(layer, role, [f"{names.prefix}{names.layer}.{layer}.{path}" for path in paths])
        add(None, "final_norm", [names.prefix + names.final_norm])
        add(None, "embedding", [names.prefix + names.embedding])
        add(None, "head", ["lm_head"])
        return tuple(modules)
