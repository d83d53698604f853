"""Qwen3: a Llama that normalises each query and key head before RoPE."""

from typing import Any

from loraplex.models.native import llama
from loraplex.models.native.architecture import Architecture

CLASSES = ("Qwen3ForCausalLM",)
IMPLEMENTED = llama.IMPLEMENTED


def describe(config: Any) -> Architecture:
    attention = llama.attention(config, qk_norms=llama.QK_NORMS, **llama.attention_biases(config))
    return llama.stack(config, llama.with_windows(config, attention), llama.mlp(config))
