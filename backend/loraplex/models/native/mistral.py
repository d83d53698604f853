"""Mistral: a Llama whose every layer may have a sliding window."""

from typing import Any

from loraplex.models.native import llama
from loraplex.models.native.architecture import Architecture

CLASSES = ("MistralForCausalLM",)
IMPLEMENTED = llama.IMPLEMENTED


def describe(config: Any) -> Architecture:
    attentions = llama.with_windows(config, llama.attention(config))
    return llama.stack(config, attentions, llama.mlp(config))
