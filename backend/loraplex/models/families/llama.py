"""Llama, which the other families are described against."""

from dataclasses import replace
from typing import Any

from loraplex.errors import InvalidArgumentError
from loraplex.models.config import ModelConfig
from loraplex.models.rope import context_length, read_rope

CLASSES = ("LlamaForCausalLM", "LLaMAForCausalLM")


def describe(config: Any) -> ModelConfig:
    biased = {"qkv", "out"} if config.attention_bias else set()
    biased |= {"gate_up", "down"} if config.mlp_bias else set()
    return replace(plain(config), biased=frozenset(biased))


def plain(config: Any) -> ModelConfig:
    """A Llama of that size, with no biases and no sliding window."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return ModelConfig(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        context_length=context_length(config),
        norm_eps=float(config.rms_norm_eps),
        rope=read_rope(config, head_dim),
        tied_head=config.tie_word_embeddings,
        windows=(None,) * config.num_hidden_layers,
    )


def windows_by_layer_type(config: Any) -> tuple[int | None, ...]:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    for kind in config.layer_types:
        if kind not in windows:
            raise InvalidArgumentError(f"the model's layer_types has {kind!r}: not implemented")
    return tuple(windows[kind] for kind in config.layer_types)
