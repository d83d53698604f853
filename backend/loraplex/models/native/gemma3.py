"""Gemma 3's text model: a Gemma 2 with Qwen3's head norms, and a RoPE for each type of layer."""

from dataclasses import replace
from typing import Any

from loraplex.models.native import gemma2, llama
from loraplex.models.native.architecture import Architecture
from loraplex.models.native.rope_config import read_rope

CLASSES = ("Gemma3ForCausalLM",)
IMPLEMENTED = gemma2.IMPLEMENTED | {"attn_logit_softcapping": ()}


def describe(config: Any) -> Architecture:
    blocks, kinds = gemma2.attentions(config, qk_norms=llama.QK_NORMS), config.layer_types
    ropes = {kind: read_rope(config, blocks[0].head_dim, kind) for kind in set(kinds)}
    pairs = zip(blocks, kinds, strict=True)
    return gemma2.stack(config, [replace(block, rope=ropes[kind]) for block, kind in pairs])
