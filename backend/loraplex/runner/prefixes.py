"""Writes an adapter's prefix of keys and values into a sequence's pages."""

from collections.abc import Sequence

import torch

from loraplex.kernels.batching import Run
from loraplex.layers.adaptation import DeviceAdapter
from loraplex.runner.rank import Rank


def store_prefixes(rank: Rank, runs: Sequence[Run[DeviceAdapter]]) -> None:
    """Through the kernel that stores a step's own, since each back end has its own layout."""
    found = [(run, run.prefix) for run in runs if run.prefix is not None]
    if not found or rank.spec.state:
        return
    stand_ins: list[Run[DeviceAdapter]] = [
        Run([0] * len(prefix), run.start - len(prefix), run.pages, None) for run, prefix in found
    ]
    kernels, tokens = rank.kernels, rank.batch(stand_ins).attention
    whole = torch.cat([prefix for _, prefix in found])
    own = whole[:, :, :, rank.shard.span(whole.shape[3])].to(kernels.device, kernels.dtype)
    heads, dim = rank.spec.attention_on(rank.shard).num_heads, own.shape[4]
    queries = own.new_zeros(len(own), heads * dim)
    no_rope = torch.zeros(len(own), dim, device=kernels.device)
    no_rope[:, : dim // 2] = 1
    for layer, slot in enumerate(rank.spec.kv_groups.slots):
        qkv = torch.cat([queries, own[:, layer].flatten(1)], 1)
        kv = rank.pool.kv[slot.layer]
        kernels.rotate_and_store(qkv, no_rope, None, 0.0, kv, tokens.of(slot.group))
