"""Mistral: a Llama whose every layer may have a sliding window."""

from dataclasses import replace
from typing import Any

from loraplex.models.config import ModelConfig
from loraplex.models.families import llama

CLASSES = ("MistralForCausalLM",)


def describe(config: Any) -> ModelConfig:
    if getattr(config, "layer_types", None):
        return replace(llama.plain(config), windows=llama.windows_by_layer_type(config))
    return replace(llama.plain(config), windows=(config.sliding_window,) * config.num_hidden_layers)
