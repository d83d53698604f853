"""Gemma 2: a Llama with GELU, a norm after each block as well as before, and capped scores."""

from typing import Any

from loraplex.kernels.layout import GELU
from loraplex.models.native import llama
from loraplex.models.native.architecture import Architecture
from loraplex.models.native.blocks import Attention

CLASSES = ("Gemma2ForCausalLM",)
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
    "use_bidirectional_attention": (False,),
}


def describe(config: Any) -> Architecture:
    return stack(config, attentions(config))


def attentions(config: Any, **changes: Any) -> list[Attention]:
    block = llama.attention(
        config,
        post_norm="post_attention_layernorm",
        scale=config.query_pre_attn_scalar**-0.5,
        cap=config.attn_logit_softcapping,
        **llama.attention_biases(config),
        **changes,
    )
    return llama.with_windows(config, block)


def stack(config: Any, blocks: list[Attention]) -> Architecture:
    norms = {"norm": "pre_feedforward_layernorm", "post_norm": "post_feedforward_layernorm"}
    return llama.stack(
        config,
        blocks,
        llama.mlp(config, activation=GELU, **norms),
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )
