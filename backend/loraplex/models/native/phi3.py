"""Phi-3: a Mistral with fused projections."""

from typing import Any

from loraplex.models.native import llama
from loraplex.models.native.architecture import Architecture

CLASSES = ("Phi3ForCausalLM",)
IMPLEMENTED = llama.IMPLEMENTED


def describe(config: Any) -> Architecture:
    attention = llama.attention(config, qkv=("self_attn.qkv_proj",))
    mlp = llama.mlp(config, up=("mlp.gate_up_proj",))
    return llama.stack(config, llama.with_windows(config, attention), mlp)
