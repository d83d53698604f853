"""Llama, which the other families are described against."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loraplex.kernels.layout import Attention
from loraplex.models.config import LayerForm, ModelConfig, Names
from loraplex.models.rope import context_length, read_rope
from loraplex.runtime.errors import InvalidArgumentError

CLASSES = ("LlamaForCausalLM", "LLaMAForCausalLM")
# Options that would change the arithmetic, with the values that the decoder does implement.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "hidden_act": ("silu", "swish"),
}
NAMES = Names(
    prefix="model.",
    layer="layers",
    in_layer={
        "attention_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": ("mlp.down_proj",),
    },
    embedding="embed_tokens",
    final_norm="norm",
    default_targets=("q_proj", "v_proj"),
)
QK_NORM = {"qk_norm": ("self_attn.q_norm", "self_attn.k_norm")}


def describe(config: Any) -> ModelConfig:
    biased = {"gate_up", "down"} if config.mlp_bias else set()
    return replace(plain(config), biased=attention_biases(config) | biased)


def plain(config: Any, windows: Sequence[int | None] | None = None, **roles: Any) -> ModelConfig:
    """A Llama of that size with no biases. `roles` adds or renames modules of a layer."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = read_rope(config, head_dim)
    windows = windows or [None] * config.num_hidden_layers
    return ModelConfig(
        family=config.model_type,
        names=replace(NAMES, in_layer={**NAMES.in_layer, **roles}),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        layers=tuple(LayerForm(Attention(head_dim**-0.5, window), rope) for window in windows),
        context_length=context_length(config),
        norm_eps=float(config.rms_norm_eps),
        tied_head=config.tie_word_embeddings,
    )


def attention_biases(config: Any) -> frozenset[str]:
    return frozenset({"qkv", "out"} if config.attention_bias else ())


def sliding_windows(config: Any) -> list[int | None]:
    """By each layer's type or, where the config lists none, the same for all."""
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        if kind not in windows:
            raise InvalidArgumentError(f"the model's layer_types has {kind!r}: not implemented")
    return [windows[kind] for kind in kinds]
