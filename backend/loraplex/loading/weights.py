"""The base model's weights, joined and laid out for one back end."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear, Norm
from loraplex.layers.sharding import Shard
from loraplex.loading.checkpoint import Checkpoint
from loraplex.loading.quantization import quantize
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
    head_gain: torch.Tensor | None  # on the logits, for a normed head
    num_bytes: int  # of the matrices


def load_weights(
    checkpoint: Checkpoint,
    shard: Shard,
    kernels: Kernels,
    rounding: torch.dtype | None,
    *,
    int8: bool = False,
) -> Weights:
    """Uses every tensor of the checkpoint, or raises. Matrices are first cast to `rounding`.

    With `int8`, the products' matrices are quantised instead. The embedding is not.
    """
    config, device, sizes = checkpoint.config, kernels.device, []

    def pack(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        joined = parts[0] if len(parts) == 1 else torch.cat([part.to(device) for part in parts])
        keep = rounding is None or not joined.is_floating_point()
        packed = kernels.pack_base(joined if keep else joined.to(rounding))
        sizes.append(packed.nbytes)
        return packed

    def biases(parts: Sequence[Module], dtype: torch.dtype) -> torch.Tensor | None:
        found = ((part, checkpoint.bias(part)) for part in parts)
        cut = [x for part, bias in found if bias is not None for x in shard.cut_bias(part, bias)]
        return torch.cat(cut).to(device, dtype) if cut else None

    def build(parts: Sequence[Module]) -> Any:
        first = parts[0]
        if first.is_norm:
            tensors = [checkpoint.weight(part) for part in parts]
            weight = torch.stack(tensors).squeeze(0).to(device).float() + config.norm_offset
            return Norm(weight, biases(parts, torch.float32), config.norm_eps, first.target)
        slices, scales = [], []
        for part in parts:
            weight = checkpoint.weight(part)
            if int8:  # before it is cut, so that the number of ranks changes no weight
                weight, by_row = quantize(weight.to(device))
                scales += [
                    x[:, 0] for x in shard.cut_weight(part, by_row[:, None].expand_as(weight))
                ]
            slices += shard.cut_weight(part, weight)
        bias, widths = biases(parts, kernels.dtype), tuple(map(len, slices))
        joined = torch.cat(scales) if int8 else None
        return Linear(pack(slices), bias, slices[0].shape[1], widths, first.target, joined)

    *inner, final, embedding, head = config.modules
    layers = []
    for _, modules in groupby(inner, lambda module: module.layer):
        roles = groupby(modules, lambda module: module.role)
        layers.append(Layer(**{role: build(list(parts)) for role, parts in roles}))
        log.info("loading weights: layer %d of %d", len(layers), config.num_layers)

    head_linear = build([head])
    table, positions, gain = head_linear.weight, None, None
    if int8 or not checkpoint.is_tied:
        table = pack([checkpoint.weight(embedding)[:, shard.hidden]])
    if config.names.positions:
        name = f"{config.names.prefix}{config.names.positions}.weight"
        whole = checkpoint.read(name, config.context_length, config.hidden_size)
        positions = pack([whole[:, shard.hidden]])
    if config.normed_head:
        gain = norming_gain(checkpoint.weight(head)).to(device)
    final_norm = build([final])
    checkpoint.require_all_read()
    return Weights(table, positions, tuple(layers), final_norm, head_linear, gain, sum(sizes))


def norming_gain(head: torch.Tensor) -> torch.Tensor:
    """One over each row's length. Scaling the rows themselves would round them a second time."""
    lengths = torch.cat([rows.float().norm(dim=1) for rows in head.split(1024)])
    return 1 / lengths.clamp_min(1e-12)
