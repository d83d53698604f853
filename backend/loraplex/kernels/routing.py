"""Sorts a mixture's work by expert and then by adapter, without reading from the device."""

from dataclasses import replace
from typing import NamedTuple

import torch

from loraplex.kernels.layout import LoraBatch


class Routing(NamedTuple):
    """An assignment is one row's visit to one of its experts. These are in sorted order."""

    order: torch.Tensor  # each one's place in the flattened choices
    sources: torch.Tensor  # its row
    experts: torch.Tensor  # its expert
    starts: torch.Tensor  # [experts + 1] where each expert's begin
    lora: LoraBatch | None  # whose rows are the assignments


def route(chosen: torch.Tensor, num_experts: int, batch: LoraBatch | None) -> Routing:
    """`chosen` is [rows, k]. Every table's size follows from the sizes of the arguments."""
    num_owners = len(batch.segments) + 1 if batch else 1
    keys = chosen * num_owners + batch.owners[:, None] if batch else chosen
    keys, order = keys.flatten().sort(stable=True)
    experts = keys // num_owners
    starts = torch.searchsorted(experts, torch.arange(num_experts + 1, device=keys.device))
    routing = Routing(order, order // chosen.shape[1], experts, starts, None)
    if batch is None:
        return routing

    # A segment begins at every so many assignments of one expert and one adapter.
    places, owners = torch.arange(len(keys), device=keys.device), keys % num_owners
    begins = ((places - torch.searchsorted(keys, keys)) % batch.segment_rows == 0) & (owners > 0)
    lengths = (torch.searchsorted(keys, keys, right=True) - places).clamp_max(batch.segment_rows)
    tables = batch.segments[(owners - 1).clamp_min(0), 2]
    segments = torch.stack([places, lengths * begins, tables, experts], 1)
    most = len(keys) // batch.segment_rows + num_experts * len(batch.segments)
    if most < len(segments):
        segments = segments[begins.logical_not().sort(stable=True).indices[:most]]
    return routing._replace(lora=replace(batch, rows=places, segments=segments, owners=owners))
