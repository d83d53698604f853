"""Qwen2: a Llama with biases on q, k and v, whose later layers may have a sliding window."""

from typing import Any

from loraplex.models.native import llama
from loraplex.models.native.architecture import Architecture

CLASSES = ("Qwen2ForCausalLM",)
IMPLEMENTED = llama.IMPLEMENTED


def describe(config: Any) -> Architecture:
    attention = llama.attention(config, qkv_bias=True)
    return llama.stack(config, llama.with_windows(config, attention), llama.mlp(config))
