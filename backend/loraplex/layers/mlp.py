"""The feed-forward network."""

from dataclasses import dataclass

import torch

from loraplex.kernels.layout import Activation, Linear
from loraplex.layers.context import ForwardContext


@dataclass(frozen=True)
class MlpLayer:
    up: Linear  # the gate and the up projection side by side, if the activation is gated
    down: Linear
    activation: Activation

    def forward(self, context: ForwardContext, x: torch.Tensor) -> torch.Tensor:
        """Returns this rank's partial result."""
        x = context.kernels.activate(context.linear(x, self.up, for_next=True), self.activation)
        return context.linear(x, self.down, for_next=True)
