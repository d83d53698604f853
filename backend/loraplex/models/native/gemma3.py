"""Gemma 3's text model: a Gemma 2 with Qwen3's head norms, and a RoPE for each type of layer."""

from dataclasses import replace
from typing import Any

from loraplex.models.config import ModelConfig
from loraplex.models.native import gemma2, llama
from loraplex.models.rope import read_rope

CLASSES = ("Gemma3ForCausalLM",)
IMPLEMENTED = gemma2.IMPLEMENTED | {"attn_logit_softcapping": ()}


def describe(config: Any) -> ModelConfig:
    model = gemma2.describe(config, **llama.QK_NORM)
    ropes = {kind: read_rope(config, model.head_dim, kind) for kind in set(config.layer_types)}
    layers = zip(model.layers, config.layer_types, strict=True)
    return replace(model, layers=tuple(layer._replace(rope=ropes[kind]) for layer, kind in layers))
