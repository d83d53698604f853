"""Loads one rank: its shard of the weights, and its pool."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from loraplex.kernels.batching import Batch, Run, build_batch
from loraplex.kernels.cpu.compiler import compile_apart
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear, PageShape, Pool
from loraplex.kernels.probe import check_kernels
from loraplex.layers.adaptation import DeviceAdapter
from loraplex.layers.sharding import Group, Shard
from loraplex.loading.checkpoint import Checkpoint
from loraplex.loading.formats import choose_format
from loraplex.loading.formats.interface import AnyFormat
from loraplex.loading.weights import CheckpointLoader
from loraplex.models.protocol import BaseWeights, Model
from loraplex.models.spec import ModelSpec, PagedKV
from loraplex.runner import resources
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.settings import Settings
from loraplex.runtime.threads import count_threads, use_threads
from loraplex.runtime.values import format_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankPlan:
    """What one rank is to load."""

    settings: Settings
    spec: ModelSpec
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


@dataclass(frozen=True)
class Rank:
    """One device's part of an engine, loaded."""

    spec: ModelSpec
    shard: Shard
    group: Group
    kernels: Kernels
    model: Model
    weight_bytes: int  # of the model's matrices
    pool: Pool
    base: BaseWeights  # for the adapters that need the base model's values, such as DoRA

    def batch(
        self, runs: Sequence[Run[DeviceAdapter]], static: torch.Tensor | None = None
    ) -> Batch[DeviceAdapter]:
        return build_batch(
            runs, self.kernels, self._group_size, static, self.spec.kv_groups.windows
        )

    @cached_property
    def _group_size(self) -> int:
        return self.spec.attention_on(self.shard).group_size


def load_rank(plan: RankPlan, checkpoint: Checkpoint, group: Group) -> Rank:
    """Call it on the thread that will run the steps."""
    settings, spec, shard, device = plan.settings, plan.spec, plan.shard, plan.device
    use_threads(plan.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    kernels = resources.choose_kernels(
        settings.kernels, device, plan.rounding or checkpoint.dtype, plan.threads
    )
    kernels.kv_dtype = resources.choose_kv_dtype(settings.kv_cache_dtype, kernels)
    loader = CheckpointLoader(checkpoint, kernels, shard, group, settings.quantize, plan.rounding)
    _check_kernels(
        kernels, spec.attention_on(shard), choose_format(settings.quantize, plan.rounding)
    )
    model, spec = loader.load_model()
    if spec.state and kernels.kv_dtype != kernels.dtype:
        raise InvalidArgumentError(
            f"kv_cache_dtype is {settings.kv_cache_dtype}, but this {spec.family} model runs by "
            "sequence, on its own cache. Leave --kv-cache-dtype out"
        )
    is_alone = device.type == "cuda" and group.size == 1
    kernels.joins_lora = is_alone and "joined-lora" not in settings.disable
    size = resources.pool_bytes(settings, device, plan.sharers * plan.devices.count(device))
    if spec.state and device.type == "cuda" and settings.memory is None:
        size //= 2  # the sequences' states take as much again, beside the pool
    pool = _make_pool(spec.page_shape(shard, kernels.kv_dtype), size, device)
    resources.return_freed_memory()
    return Rank(spec, shard, group, kernels, model, loader.num_bytes, pool, loader.base)


def _check_kernels(kernels: Kernels, heads: PagedKV, weight_format: AnyFormat) -> None:
    def pack(weight: torch.Tensor) -> tuple[Linear, torch.Tensor]:
        matrix = weight_format.from_dense(weight, kernels.device)
        return weight_format.pack([matrix], kernels), weight_format.dequantize(matrix).cpu()

    log.info("compiling and checking the %s kernels", kernels.name)
    if kernels.name == "cpu":
        compile_apart()
    shape = (heads.num_heads, heads.num_kv_heads, heads.head_dim)
    check_kernels(kernels, *shape, alibi=heads.alibi, pack=pack)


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
