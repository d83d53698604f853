"""Qwen2: a Llama with biases on q, k and v, whose later layers may have a sliding window."""

from dataclasses import replace
from typing import Any

from loraplex.models.config import ModelConfig
from loraplex.models.native import llama

CLASSES = ("Qwen2ForCausalLM",)
IMPLEMENTED = llama.IMPLEMENTED


def describe(config: Any) -> ModelConfig:
    return replace(llama.plain(config, llama.sliding_windows(config)), biased=frozenset({"qkv"}))
