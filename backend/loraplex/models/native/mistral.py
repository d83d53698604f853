"""Mistral: a Llama whose every layer may have a sliding window."""

from typing import Any

from loraplex.models.config import ModelConfig
from loraplex.models.native import llama

CLASSES = ("MistralForCausalLM",)
IMPLEMENTED = llama.IMPLEMENTED


def describe(config: Any) -> ModelConfig:
    return llama.plain(config, llama.sliding_windows(config))
