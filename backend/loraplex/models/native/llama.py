"""Llama, which the other families are described against."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loraplex.models.native.architecture import Architecture
from loraplex.models.native.blocks import Attention, Mlp
from loraplex.models.native.rope_config import context_length, read_rope
from loraplex.runtime.errors import InvalidArgumentError

CLASSES = ("LlamaForCausalLM", "LLaMAForCausalLM")
# Options that would change the arithmetic, with the values that the decoder does implement.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "hidden_act": ("silu", "swish"),
}
QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def describe(config: Any) -> Architecture:
    attentions = [attention(config, **attention_biases(config))] * config.num_hidden_layers
    return stack(config, attentions, mlp(config, bias=config.mlp_bias))


def attention(config: Any, **changes: Any) -> Attention:
    """Llama's block at the config's size, with no biases, and with any fields changed."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    block = Attention(
        norm="input_layernorm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.o_proj",
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        rope=read_rope(config, head_dim),
        scale=head_dim**-0.5,
    )
    return replace(block, **changes)


def mlp(config: Any, **changes: Any) -> Mlp:
    """Llama's block at the config's size, with no biases, and with any fields changed."""
    block = Mlp(
        norm="post_attention_layernorm",
        up=("mlp.gate_proj", "mlp.up_proj"),
        down="mlp.down_proj",
        size=config.intermediate_size,
    )
    return replace(block, **changes)


def stack(config: Any, attentions: Sequence[Attention], mlp: Mlp, **fields: Any) -> Architecture:
    """A layer for each attention block, each followed by the MLP."""
    return Architecture(
        family=config.model_type,
        layers=tuple((block, mlp) for block in attentions),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        context_length=context_length(config),
        norm_eps=float(config.rms_norm_eps),
        tied_head=config.tie_word_embeddings,
        **fields,
    )


def attention_biases(config: Any) -> dict[str, bool]:
    return dict.fromkeys(("qkv_bias", "out_bias"), bool(config.attention_bias))


def with_windows(config: Any, block: Attention) -> list[Attention]:
    """The block for each layer, with the sliding window of that layer's type. If the config lists
    no types, every layer gets the window."""
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        if kind not in windows:
            raise InvalidArgumentError(f"the model's layer_types has {kind!r}: not implemented")
    return [replace(block, window=windows[kind]) for kind in kinds]
