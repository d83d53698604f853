"""The base model's weights, joined and laid out for one back end."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear, Norm
from loraplex.models.checkpoint import Checkpoint
from loraplex.models.config import Module

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    qk_norm: Norm | None = None  # its weight is [2, head_dim]
    after_attention_norm: Norm | None = None
    after_mlp_norm: Norm | None = None


@dataclass(frozen=True)
class Weights:
    embedding: torch.Tensor
    positions: torch.Tensor | None
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear


def load_weights(checkpoint: Checkpoint, kernels: Kernels, rounding: torch.dtype | None) -> Weights:
    """Uses every tensor of the checkpoint, or raises. Matrices are first cast to `rounding`."""
    config, device = checkpoint.config, kernels.device

    def pack(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        joined = parts[0] if len(parts) == 1 else torch.cat([part.to(device) for part in parts])
        return kernels.pack_base(joined.to(rounding or joined.dtype))

    def biases(parts: Sequence[Module], dtype: torch.dtype) -> torch.Tensor | None:
        found = [bias for part in parts if (bias := checkpoint.bias(part)) is not None]
        return torch.cat(found).to(device, dtype) if found else None

    def build(parts: Sequence[Module]) -> Any:
        first, tensors = parts[0], [checkpoint.weight(part) for part in parts]
        if first.is_norm:
            weight = torch.stack(tensors).squeeze(0).to(device).float() + config.norm_offset
            return Norm(weight, biases(parts, torch.float32), config.norm_eps, first.target)
        widths = tuple(width for part in parts for width in part.widths)
        bias = biases(parts, kernels.dtype)
        return Linear(pack(tensors), bias, first.in_features, widths, first.target)

    *inner, final, embedding, head = config.modules
    layers = []
    for _, modules in groupby(inner, lambda module: module.layer):
        roles = groupby(modules, lambda module: module.role)
        layers.append(Layer(**{role: build(list(parts)) for role, parts in roles}))
        log.info("loading weights: layer %d of %d", len(layers), config.num_layers)

    head_linear = build([head])
    table = head_linear.weight if checkpoint.is_tied else pack([checkpoint.weight(embedding)])
    positions = None
    if config.names.positions:
        name = f"{config.names.prefix}{config.names.positions}.weight"
        positions = pack([checkpoint.read(name, config.context_length, config.hidden_size)])
    weights = Weights(table, positions, tuple(layers), build([final]), head_linear)
    checkpoint.require_all_read()
    return weights
