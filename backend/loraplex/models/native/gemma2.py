"""Gemma 2: a Llama with GELU, a norm after each block as well as before, and capped scores."""

from dataclasses import replace
from typing import Any

from loraplex.kernels.layout import GELU
from loraplex.models.config import ModelConfig
from loraplex.models.native import llama

CLASSES = ("Gemma2ForCausalLM",)
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
    "use_bidirectional_attention": (False,),
}
_NORMS = {
    "after_attention_norm": ("post_attention_layernorm",),
    "mlp_norm": ("pre_feedforward_layernorm",),
    "after_mlp_norm": ("post_feedforward_layernorm",),
}


def describe(config: Any, **roles: Any) -> ModelConfig:
    model = llama.plain(config, llama.sliding_windows(config), **_NORMS, **roles)
    scoring = {"scale": config.query_pre_attn_scalar**-0.5, "cap": config.attn_logit_softcapping}
    return replace(
        model,
        layers=tuple(x._replace(attention=x.attention._replace(**scoring)) for x in model.layers),
        biased=llama.attention_biases(config),
        activation=GELU,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )
