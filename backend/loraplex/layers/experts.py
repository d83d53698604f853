"""A mixture of experts, in which each expert's matrices are LoRA targets of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from loraplex.kernels.layout import Linear
from loraplex.layers.adaptation import Feature
from loraplex.layers.rows import Rows


@dataclass(frozen=True, eq=False)
class ExpertsLayer:
    ups: Sequence[Linear]  # with the gate beside it, if there is one
    downs: Sequence[Linear]
    activate: Callable[[torch.Tensor], torch.Tensor]
    # Gets the experts' results, and the expert of each row.
    post_norm: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None

    def __call__(
        self, rows: Rows, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Returns each row's weighted sum of its experts. `chosen` and `weights` are [rows, k].

        It reads the choices from the device, to group the rows by expert.
        """
        experts, order = chosen.flatten().sort(stable=True)
        sources = order // chosen.shape[1]
        used, counts = (part.tolist() for part in experts.unique_consecutive(return_counts=True))
        groups = [Rows(rows.kernels, rows.pool, ())] * len(used)
        if Feature.EXPERTS in rows.features:
            own = ([rows.adapters[row] for row in part.tolist()] for part in sources.split(counts))
            groups = [Rows(rows.kernels, rows.pool, adapters) for adapters in own]

        def project(inputs: torch.Tensor, linears: Sequence[Linear]) -> torch.Tensor:
            parts = zip(groups, inputs.contiguous().split(counts), used, strict=True)
            return torch.cat([group.linear(part, linears[e]) for group, part, e in parts])

        y = project(self.activate(project(x[sources], self.ups)), self.downs)
        if self.post_norm:
            y = self.post_norm(y, experts)
        # Back in the rows' order, since a scattered sum would round differently from run to run.
        y = torch.empty_like(y).index_copy_(0, order, y).unflatten(0, chosen.shape)
        return (y * weights[:, :, None]).sum(1).to(x.dtype)
