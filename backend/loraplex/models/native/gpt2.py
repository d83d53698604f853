"""GPT-2: learned positions, layer norms, an MLP with no gate, and Conv1D modules with biases."""

from dataclasses import replace
from typing import Any

from loraplex.kernels.layout import GELU
from loraplex.layers.rope import Rope
from loraplex.models.native.architecture import Architecture
from loraplex.models.native.blocks import Attention, Mlp

CLASSES = ("GPT2LMHeadModel",)
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "add_cross_attention": (False,),
}


def describe(config: Any) -> Architecture:
    head_dim = config.n_embd // config.n_head
    attention = Attention(
        norm="ln_1",
        qkv=("attn.c_attn",),
        out="attn.c_proj",
        qkv_bias=True,
        out_bias=True,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_dim=head_dim,
        rope=Rope.none(head_dim),
        scale=head_dim**-0.5 if config.scale_attn_weights else 1.0,
    )
    mlp = Mlp(
        norm="ln_2",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        bias=True,
        size=config.n_inner or 4 * config.n_embd,
        activation=GELU._replace(gated=False),
    )
    divisors = [
        i + 1 if config.scale_attn_by_inverse_layer_idx else 1 for i in range(config.n_layer)
    ]
    return Architecture(
        family=config.model_type,
        layers=tuple((replace(attention, scale=attention.scale / by), mlp) for by in divisors),
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        context_length=config.n_positions,
        norm_eps=float(config.layer_norm_epsilon),
        tied_head=config.tie_word_embeddings,
        prefix="transformer.",
        layer_list="h",
        embedding="wte",
        final_norm="ln_f",
        positions="wpe",
        default_targets=("c_attn",),
        transposed=True,
        layer_norm=True,
    )
