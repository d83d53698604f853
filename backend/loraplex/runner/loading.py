"""Loads one rank: its shard of the weights, and its pool."""

import logging
from dataclasses import dataclass

import torch

from loraplex.kernels.cpu.compiler import compile_apart
from loraplex.kernels.layout import PageShape, Pool
from loraplex.kernels.probe import check_kernels
from loraplex.layers.sharding import Group, Shard
from loraplex.loading.checkpoint import Checkpoint
from loraplex.loading.weights import load_weights
from loraplex.models.decoder import Decoder
from loraplex.runner import resources
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.settings import Settings
from loraplex.runtime.threads import count_threads, use_threads
from loraplex.runtime.values import format_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankPlan:
    settings: Settings
    shard: Shard
    devices: tuple[torch.device, ...]  # of every rank
    sharers: int  # instances on those devices

    @property
    def device(self) -> torch.device:
        return self.devices[self.shard.rank]

    @property
    def rounding(self) -> torch.dtype | None:
        return None if self.settings.dtype == "auto" else getattr(torch, self.settings.dtype)

    @property
    def threads(self) -> int:
        return count_threads(self.settings, self.sharers * len(self.devices))


def load_rank(plan: RankPlan, checkpoint: Checkpoint, group: Group) -> tuple[Decoder, Pool]:
    """The calling thread is the one that must run the steps."""
    settings, device, config = plan.settings, plan.device, plan.shard.config
    use_threads(plan.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    kernels = resources.choose_kernels(
        settings.kernels, device, plan.rounding or checkpoint.dtype, plan.threads
    )
    log.info("compiling and checking the %s kernels", kernels.name)
    if kernels.name == "cpu":
        compile_apart("loraplex.kernels.cpu")
    heads, int8 = (config.num_heads, config.num_kv_heads), settings.quantize == "int8"
    check_kernels(kernels, *heads, config.head_dim, alibi=bool(config.alibi), int8=int8)
    weights = load_weights(checkpoint, plan.shard, kernels, plan.rounding, int8=int8)
    size = resources.pool_bytes(settings, device, plan.sharers * plan.devices.count(device))
    pool = _make_pool(plan.shard.page(kernels.dtype), size, device)
    resources.return_freed_memory()
    return Decoder(plan.shard, weights, kernels, group), pool


def _make_pool(page: PageShape, size: int, device: torch.device) -> Pool:
    if size < page.num_bytes:
        raise InvalidArgumentError(
            f"memory gives an instance {format_size(size)}, and one page of this model takes "
            f"{format_size(page.num_bytes)}. Raise --memory"
        )
    try:
        return Pool(page, size // page.num_bytes, device)
    except (RuntimeError, OSError) as error:
        raise InvalidArgumentError(
            f"{device} has no room for a pool of {format_size(size)}. Lower --memory"
        ) from error
