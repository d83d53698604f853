"""Qwen3: a Llama that normalises each query and key head before RoPE."""

from dataclasses import replace
from typing import Any

from loraplex.models.config import ModelConfig
from loraplex.models.native import llama

CLASSES = ("Qwen3ForCausalLM",)
IMPLEMENTED = llama.IMPLEMENTED


def describe(config: Any) -> ModelConfig:
    model = llama.plain(config, llama.sliding_windows(config), **llama.QK_NORM)
    return replace(model, biased=llama.attention_biases(config))
