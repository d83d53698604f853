"""All that the rest of Loraplex knows of a model, whatever its architecture. Holds no weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from loraplex.kernels.layout import MAX_GROUP_SIZE, MAX_HEAD_DIM, PageShape
from loraplex.layers.modules import ExpertBank, Module, Split, TorchModule
from loraplex.layers.sharding import Shard
from loraplex.models.kv_groups import KvGroups, group_layers
from loraplex.models.protocol import Model, ModelBuilder
from loraplex.models.vision import Vision
from loraplex.runtime.errors import InvalidArgumentError


class PagedKV(NamedTuple):
    """The cache of a layer that keeps keys and values in the pool's pages."""

    num_heads: int  # of the queries that read it
    num_kv_heads: int
    head_dim: int
    window: int | None = None  # a token reads this many positions, its own included
    alibi: bool = False

    @property
    def group_size(self) -> int:
        """Query heads for each KV head."""
        return self.num_heads // self.num_kv_heads

    def on(self, shard: Shard) -> "PagedKV":
        """One rank's part."""
        heads, kv_heads = shard.count(self.num_heads), shard.count(self.num_kv_heads)
        return self._replace(num_heads=heads, num_kv_heads=kv_heads)

    def check(self) -> None:
        """Raises unless the attention kernels have room for it."""
        if self.head_dim > MAX_HEAD_DIM or self.head_dim % 2:
            raise InvalidArgumentError(
                f"the model's head_dim is {self.head_dim}: it must be even, up to {MAX_HEAD_DIM}"
            )
        group_size, rest = divmod(self.num_heads, self.num_kv_heads)
        if rest or group_size > MAX_GROUP_SIZE:
            raise InvalidArgumentError(
                f"the model's num_attention_heads ({self.num_heads}) must be 1 to "
                f"{MAX_GROUP_SIZE} times its num_key_value_heads ({self.num_kv_heads})"
            )


class SequenceState(NamedTuple):
    """The cache of a model that keeps each sequence's state itself, outside the pool.

    The sequence holds as many bytes of pages all the same, so the pool's size bounds the states.
    """

    bytes_per_token: int
    fixed_bytes: int  # such as a recurrent layer's state
    window: int | None = None
    window_bytes_per_token: int = 0  # of the layers that keep only that window
    prefix_shape: tuple[int, int, int] | None = None  # see ModelSpec


CacheSpec = PagedKV | SequenceState | None  # None for a layer that keeps nothing between steps


@dataclass(frozen=True)
class ModelSpec:
    """It is sent to the other ranks, so it must pickle."""

    family: str
    builder: ModelBuilder
    # Those between the embedding and the LM head, with their targets numbered from 0.
    modules: tuple[Module, ...]
    caches: tuple[CacheSpec, ...]  # of each block of each layer, in order
    embedding_name: str
    vocab_size: int
    hidden_size: int
    context_length: int
    default_targets: tuple[str, ...]  # PEFT's, for a config with no target_modules
    tied_head: bool
    normed_head: bool = False  # each row of the LM head counts as if it had length 1
    logit_cap: float | None = None
    vision: Vision | None = None
    # An encoder is any hosted model without an LM head. It reads each prompt in one step.
    kind: Literal["decoder", "encoder", "encoder-decoder"] = "decoder"
    generates: bool = True  # if not, its embedding stands in for the LM head, which is never used
    backbone: str = ""  # what a class with a head calls an encoder
    encoded_size: int | None = None  # of its hidden states, if they are not as wide as an embedding
    decoder_start: int = 0  # the token that an encoder-decoder's answer follows
    embedding_copies: tuple[str, ...] = ()  # other modules with the embedding's matrix
    takes_embeddings: bool = True  # given ones count as its own do
    implementation: str = "native"  # the way that it runs, in words
    head_name: str = "lm_head"
    head_has_bias: bool = False
    experts: tuple[ExpertBank, ...] = ()  # their modules are among `modules`
    torch_modules: tuple[TorchModule, ...] = ()  # norms and routers, outside any vision tower
    idle_parts: tuple[str, ...] = ()  # modules that no text passes through
    tp_heads: tuple[int, int] | None = None  # the query and KV heads that a tp_plan divides
    tp_fault: str | None = None  # why ranks cannot divide it, if they cannot
    lacks_pictures: bool = False  # the model can read them, but it is served for text only

    def __post_init__(self) -> None:
        for cache in self._paged:
            cache.check()
        if len({cache[:3] for cache in self._paged}) > 1:
            raise InvalidArgumentError("the model's layers must all have the same attention heads")

    # Ranks split the embedding and the LM head along the hidden size and not the vocabulary, so
    # that the split stays the same whatever an adapter does to the vocabulary.
    @cached_property
    def embedding(self) -> Module:
        last, widths = self.modules[-1], (self.hidden_size,)
        module = Module(self.embedding_name, "embedding", self.vocab_size, widths, Split("outputs"))
        return module._replace(target=last.target + len(last.widths))

    @cached_property
    def head(self) -> Module:
        shape = (self.hidden_size, (self.vocab_size,))
        module = Module(self.head_name, "lm_head", *shape, Split("inputs"), self.head_has_bias)
        return module._replace(target=self.embedding.target + 1)

    @property
    def all_modules(self) -> tuple[Module, ...]:
        return (*self.modules, self.embedding, self.head)

    @property
    def own_modules(self) -> tuple[Module, ...]:
        """Without the LM head of a model that has none."""
        return self.all_modules if self.generates else self.all_modules[:-1]

    @property
    def output_size(self) -> int:
        return self.encoded_size or self.hidden_size

    @property
    def vision_modules(self) -> tuple[TorchModule, ...]:
        return self.vision.modules if self.vision else ()

    @cached_property
    def projections(self) -> tuple[Module, ...]:
        return tuple(module for module in self.modules if not module.is_norm)

    @cached_property
    def targets(self) -> tuple[Module, ...]:
        """The module of each target, by the target's number."""
        every = (*self.all_modules, *self.input_modules.values())
        return tuple(module for module in every for _ in module.widths)

    @cached_property
    def input_modules(self) -> dict[str, Module]:
        """For each module that is multiplied alone, a target whose outputs are its inputs."""
        found: dict[str, Module] = {}
        for module in self.modules:
            axis, unit, _ = module.split
            if module.kind == "linear" and (axis == "inputs" or self.implementation != "native"):
                split = Split("outputs", unit) if axis == "inputs" else Split()
                inputs = Module(module.name, "linear", 1, (module.in_features,), split)
                found[module.name] = inputs._replace(target=self.head.target + 1 + len(found))
        return found

    @property
    def prefix_shape(self) -> tuple[int, int, int] | None:
        """The layers, KV heads and head size of a prefix of keys and values, if it takes one."""
        if self.family in ("bloom", "gpt_bigcode"):  # for which PEFT lays a prefix out otherwise
            return None
        if self.state:
            return self.state.prefix_shape
        return len(self._paged), self._paged[0].num_kv_heads, self._paged[0].head_dim

    @property
    def projection_size(self) -> int:
        """Weights in the projections, which is also their multiply-adds for one token."""
        return sum(module.in_features * module.out_features for module in self.projections)

    @property
    def attention_width(self) -> int:
        """Query features in all layers. Attending to one position takes twice as many
        multiply-adds."""
        if self.state:  # a guess, as if it were keys and values of four bytes
            return max(1, (self.state.bytes_per_token + self.state.window_bytes_per_token) // 8)
        return sum(cache.num_heads * cache.head_dim for cache in self._paged)

    def attention_on(self, shard: Shard) -> PagedKV:
        """The heads that one rank has in each attention layer. One, if no layer is paged."""
        return self._paged[0].on(shard) if self._paged else PagedKV(1, 1, 16)

    @cached_property
    def kv_groups(self) -> KvGroups:
        if not (state := self.state):
            return group_layers([cache.window for cache in self._paged], self.context_length)
        count = -(-state.window_bytes_per_token // state.bytes_per_token)
        return KvGroups(1, (None, *[state.window] * count), ())

    def page_shape(self, shard: Shard, dtype: torch.dtype) -> PageShape:
        """`dtype` is the KV cache's."""
        if self.state:
            return PageShape(1, 1, -(-self.state.bytes_per_token // (2 * dtype.itemsize)), dtype)
        heads = self.attention_on(shard)
        return PageShape(self.kv_groups.size, heads.num_kv_heads, heads.head_dim, dtype)

    def shards(self, size: int) -> list[Shard]:
        """One for each rank. Raises unless that many ranks can divide the attention heads."""
        heads, kv_heads = self.tp_heads or self.attention_on(Shard())[:2]
        counts = [n for n in range(1, heads + 1) if not heads % n and not kv_heads % n]
        if self.tp_heads is None:  # our own attention can also give ranks copies of a KV head
            counts += [n for n in range(2 * kv_heads, heads + 1, kv_heads) if not heads % n]
        if self.tp_fault and size > 1:
            raise InvalidArgumentError(
                f"tensor_parallel is {size}, but this {self.family} model {self.tp_fault}. "
                "Serve it on one device"
            )
        if size not in counts:
            raise InvalidArgumentError(
                f"tensor_parallel is {size}, which cannot divide this model's {heads} "
                f"attention heads and {kv_heads} KV heads. It may be {', '.join(map(str, counts))}"
            )
        return [Shard(rank, size) for rank in range(size)]

    @cached_property
    def state(self) -> SequenceState | None:
        """If there is one, no page holds keys and values, so sequences can share none."""
        return next((cache for cache in self.caches if isinstance(cache, SequenceState)), None)

    @cached_property
    def _paged(self) -> list[PagedKV]:
        return [cache for cache in self.caches if isinstance(cache, PagedKV)]


class Built(NamedTuple):
    """What a `ModelBuilder` returns."""

    model: Model
    spec: ModelSpec  # with whatever only running the model could show
