"""The one decoder that every native family runs on: blocks that each add to a residual stream."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from loraplex.kernels.batching import Batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature, features_of
from loraplex.layers.context import ForwardContext
from loraplex.layers.embedding import Embedding
from loraplex.layers.lm_head import LmHead
from loraplex.layers.norm import NormLayer
from loraplex.layers.rope import RopeTables
from loraplex.layers.sharding import Group
from loraplex.models.native.blocks import Layer


class ResidualBlock(NamedTuple):
    norm: NormLayer
    layer: Layer
    post_norm: NormLayer | None


@dataclass
class Decoder:
    """A `Model`, and `Replayable`."""

    embedding: Embedding
    blocks: Sequence[ResidualBlock]
    final_norm: NormLayer
    lm_head: LmHead
    ropes: RopeTables
    kernels: Kernels
    group: Group

    def forward(self, x: torch.Tensor, batch: Batch[DeviceAdapter], pool: Pool) -> torch.Tensor:
        context = ForwardContext(self.kernels, batch, self.token_inputs(batch), pool)
        return self.run_layers(context, x)

    def can_capture(self, features: Feature) -> bool:
        return True

    def can_replay(self, batch: Batch[DeviceAdapter]) -> bool:
        # These need torch operations.
        return not features_of(batch.groups) & (Feature.QK_NORMS | Feature.INPUT_GAINS)

    def token_inputs(self, batch: Batch[DeviceAdapter]) -> Mapping[Hashable, torch.Tensor]:
        return self.ropes.at(batch.attention.positions)

    def run_layers(self, context: ForwardContext, x: torch.Tensor) -> torch.Tensor:
        update = None  # a block's result, which the next norm adds to the residual stream `x`
        for norm, layer, post_norm in self.blocks:
            update = self.group.sum(layer.forward(context, context.add_norm(x, update, norm)))
            if post_norm:
                update = context.add_norm(context.kernels.finish(update), None, post_norm)
        return context.add_norm(x, update, self.final_norm)
