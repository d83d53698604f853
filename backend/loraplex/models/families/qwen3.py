"""Qwen3: a Llama that normalises each query and key head before RoPE."""

from dataclasses import replace
from typing import Any

from loraplex.models.config import ModelConfig
from loraplex.models.families import llama

CLASSES = ("Qwen3ForCausalLM",)


def describe(config: Any) -> ModelConfig:
    return replace(
        llama.plain(config),
        qk_norm=True,
        biased=frozenset({"qkv", "out"} if config.attention_bias else ()),
        windows=llama.windows_by_layer_type(config),
    )
