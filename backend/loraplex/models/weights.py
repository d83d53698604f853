"""The base model's weights, joined and laid out for one back end."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear
from loraplex.models.checkpoint import Checkpoint
from loraplex.models.config import ModelConfig, Projection

log = logging.getLogger(__name__)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    mlp_norm: torch.Tensor
    qk_norm: torch.Tensor | None
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    embedding: torch.Tensor
    layers: tuple[Layer, ...]
    final_norm: torch.Tensor
    head: Linear


def load_weights(
    checkpoint: Checkpoint, config: ModelConfig, kernels: Kernels, rounding: torch.dtype | None
) -> Weights:
    """Uses every tensor of the checkpoint, or raises. Matrices are first cast to `rounding`."""
    hidden, vocab = config.hidden_size, config.vocab_size

    def pack(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        joined = torch.cat([part.to(kernels.device) for part in parts])
        return kernels.pack(joined.to(rounding or joined.dtype))

    def vector(name: str, size: int) -> torch.Tensor:
        return checkpoint.read(name, size).to(kernels.device, kernels.dtype, copy=True)

    def linear(parts: list[Projection]) -> Linear:
        first, bias = parts[0], None
        matrices = [
            checkpoint.read(f"{p.name}.weight", p.out_features, p.in_features) for p in parts
        ]
        if first.product in config.biased:
            bias = torch.cat([vector(f"{p.name}.bias", p.out_features) for p in parts])
        widths = tuple(part.out_features for part in parts)
        return Linear(pack(matrices), bias, first.in_features, widths, first.target)

    layers = []
    for index, projections in groupby(config.projections(), lambda p: p.layer):
        prefix, qk_norm = f"model.layers.{index}", None
        if config.qk_norm:
            norms = [vector(f"{prefix}.self_attn.{x}_norm.weight", config.head_dim) for x in "qk"]
            qk_norm = torch.stack(norms)
        products = groupby(projections, lambda p: p.product)
        layers.append(
            Layer(
                vector(f"{prefix}.input_layernorm.weight", hidden),
                vector(f"{prefix}.post_attention_layernorm.weight", hidden),
                qk_norm,
                **{product: linear(list(parts)) for product, parts in products},
            )
        )
        log.info("loading weights: layer %d of %d", index + 1, config.num_layers)

    # A tied model may hold the matrix under either name. If it holds two that differ,
    # transformers leaves them untied.
    names = [n for n in (EMBEDDING, HEAD) if n in checkpoint or not config.tied_head] or [EMBEDDING]
    tables = [checkpoint.read(name, vocab, hidden) for name in names]
    embedding = head = pack(tables[:1])
    if len(tables) == 2 and not (config.tied_head and torch.equal(*tables)):
        head = pack(tables[1:])
    final_norm = vector("model.norm.weight", hidden)
    checkpoint.require_all_read()
    head_linear = Linear(head, None, hidden, (vocab,), config.num_targets)
    return Weights(embedding, tuple(layers), final_norm, head_linear)
