"""Baichuan 1 and 2: a Llama with a fused W_pack. The 13B has ALiBi, and version 2 a NormHead.

transformers has no config class for it, and config.json names neither of those two choices.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import LlamaConfig

from loraplex.layers.rope import Rope
from loraplex.models.native import llama
from loraplex.models.native.architecture import Architecture
from loraplex.runtime.errors import InvalidArgumentError

CLASSES = ("BaichuanForCausalLM", "BaiChuanForCausalLM")
# The publisher's code ignores these, so a model that sets one needs some other code.
IMPLEMENTED = llama.IMPLEMENTED | {
    "rope_parameters": (),
    "rope_scaling": (),
    "rope_theta": (10000,),
    "tie_word_embeddings": (False,),
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_VERSIONS = {64000: 1, 125696: 2}  # by the size of the vocabulary
_ADDED_TOKENS = 4096  # that a fine-tune may bring, and still be known by its vocabulary
_POSITIONS = {(4096, 32): "rope", (5120, 40): "alibi"}  # by hidden size and layers


def parse(raw: Mapping[str, Any]) -> Any:
    config = LlamaConfig(**{key: raw[key] for key in _SIZES})
    config.rms_norm_eps = float(raw.get("rms_norm_eps", 1e-6))
    # Trainers may add max_position_embeddings to a 13B, so the published sizes come first.
    config.positions = raw.get("baichuan_positions") or _POSITIONS.get(
        (config.hidden_size, config.num_hidden_layers),
        "rope" if raw.get("max_position_embeddings") else "alibi",
    )
    lengths = [raw.get("max_position_embeddings"), raw.get("model_max_length")]
    order = lengths if config.positions == "rope" else reversed(lengths)
    config.max_position_embeddings = int(next(filter(None, order), 4096))
    config.version = raw.get("baichuan_version")
    return config


def describe(config: Any) -> Architecture:
    attention = llama.attention(config, qkv=("self_attn.W_pack",))
    if config.positions == "alibi":
        slopes = alibi_slopes(attention.num_heads)
        attention = replace(attention, rope=Rope.none(attention.head_dim), alibi=slopes)
    return replace(
        llama.stack(config, [attention] * config.num_hidden_layers, llama.mlp(config)),
        family="baichuan",
        default_targets=("W_pack",),
        normed_head=int(config.version or _infer_version(config.vocab_size)) == 2,
    )


def alibi_slopes(num_heads: int) -> tuple[float, ...]:
    """A geometric series over a power of two of the heads. The rest fall between its terms."""
    whole = 1 << (num_heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(i + 0.5 for i in range(num_heads - whole))]
    return tuple(2 ** (-8 * step / whole) for step in steps)


def _infer_version(vocab_size: int) -> int:
    for size, version in _VERSIONS.items():
        if 0 <= vocab_size - size <= _ADDED_TOKENS:
            return version
    raise InvalidArgumentError(
        f"this Baichuan's vocab_size of {vocab_size} is neither version 1's (64000) nor version "
        "2's (125696), and their heads differ. Say which it is with --baichuan-version"
    )
