"""Phi-3: a Mistral with fused projections."""

from typing import Any

from loraplex.models.config import ModelConfig
from loraplex.models.native import llama

CLASSES = ("Phi3ForCausalLM",)
IMPLEMENTED = llama.IMPLEMENTED


def describe(config: Any) -> ModelConfig:
    fused = {"qkv": ("self_attn.qkv_proj",), "gate_up": ("mlp.gate_up_proj",)}
    return llama.plain(config, llama.sliding_windows(config), **fused)
