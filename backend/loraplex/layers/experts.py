"""A mixture of experts, in which each expert's matrices are LoRA targets of their own."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from loraplex.kernels.layout import Experts
from loraplex.kernels.routing import Routing, route
from loraplex.layers.adaptation import Feature
from loraplex.layers.rows import Rows
from loraplex.layers.sharding import Group


@dataclass(frozen=True, eq=False)
class ExpertsLayer:
    """Under tensor parallelism a rank holds a part of every expert."""

    ups: Experts  # with the gate beside it, if there is one
    downs: Experts
    activate: Callable[[torch.Tensor], torch.Tensor]
    group: Group
    # Gets the experts' results, and the expert of each row.
    post_norm: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None

    def __call__(
        self, rows: Rows, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Returns each row's weighted sum of its experts. `chosen` and `weights` are [rows, k]."""
        is_adapted = rows.features & (Feature.EXPERTS | Feature.RESCALED)
        routing = route(chosen, len(self.ups.linears), rows.lora if is_adapted else None)
        y = _project(rows, x[routing.sources], self.ups, routing)
        y = _project(rows, self.activate(y), self.downs, routing)
        if self.post_norm:
            y = self.post_norm(y, routing.experts)
        # Back in the rows' order, since a scattered sum would round differently from run to run.
        y = torch.empty_like(y).index_copy_(0, routing.order, y).unflatten(0, chosen.shape)
        return self.group.sum((y * weights[:, :, None]).sum(1).to(x.dtype))


def _project(rows: Rows, x: torch.Tensor, experts: Experts, routing: Routing) -> torch.Tensor:
    kernels, first, x = rows.kernels, experts.linears[0], x.to(rows.kernels.dtype).contiguous()
    y = kernels.matmul_experts(x, experts, routing.starts)
    if routing.lora and Feature.EXPERTS in rows.features:
        kernels.add_lora(y, x, first, routing.lora, rows.pool)
    if routing.lora and Feature.RESCALED in rows.features:
        kernels.rescale(y, y, first.widths, first.first_target, routing.lora, rows.pool)
    return y
