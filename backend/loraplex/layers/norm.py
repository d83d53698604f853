"""An RMS norm or a layer norm, whose weights an adapter may replace."""

from dataclasses import replace

import torch

from loraplex.kernels.layout import Norm


class NormLayer:
    """`ForwardContext.add_norm` applies it."""

    def __init__(self, base: Norm) -> None:
        self.base = base
        self.width = len(base.weight)
        # An adapter's own weight and bias are applied to the result of this one.
        ones = torch.ones_like(base.weight)
        self.unweighted = replace(base, weight=ones, bias=None if base.bias is None else 0 * ones)
