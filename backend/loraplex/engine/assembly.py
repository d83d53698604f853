"""Builds an engine's fixed parts from its settings."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from operator import itemgetter
from pathlib import Path

import torch

from loraplex.adapters.cache.host_cache import HostCache
from loraplex.adapters.cache.loader import AdapterLoader
from loraplex.adapters.cache.resolver import AdapterResolver
from loraplex.adapters.peft.reader import AdapterReader
from loraplex.adapters.peft.text import TextReader
from loraplex.engine.adapter_check import AdapterCheck
from loraplex.kernels.layout import PAGE_TOKENS
from loraplex.layers.sharding import Group, Shard
from loraplex.loading.checkpoint import Checkpoint
from loraplex.loading.download import locate_model
from loraplex.models.config import ModelConfig
from loraplex.models.native import read_config
from loraplex.multimodal.encoder import Encoder
from loraplex.multimodal.tower import Tower
from loraplex.runner import resources
from loraplex.runner.loading import RankPlan, load_rank
from loraplex.runner.model_runner import ModelRunner
from loraplex.runner.step import warm_up
from loraplex.runtime.settings import Settings
from loraplex.runtime.threads import use_threads, worker_pool
from loraplex.scheduling.admission import Admission, Pace
from loraplex.scheduling.pages import PageTable
from loraplex.scheduling.scheduler import Scheduler
from loraplex.text.tokenizer import TextRules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    settings: Settings
    config: ModelConfig
    forward: ModelRunner
    text: TextRules
    adapters: AdapterLoader
    encoder: Encoder | None  # for a vision-language model
    threads: int  # of each rank
    max_batch_tokens: int


def assemble(settings: Settings, device_name: str, sharers: int) -> Assembly:
    resolver = AdapterResolver(settings.adapters, settings.adapter, settings.allow_hub)
    config = read_config(locate_model(settings.model, weights=False), settings)
    size = settings.tensor_parallel
    shards = [Shard(config, rank, size) for rank in range(size)]
    plan = RankPlan(settings, shards[0], resources.choose_devices(device_name, size), sharers)
    folder = locate_model(settings.model)
    checkpoint = Checkpoint(folder, config)
    text = TextRules.read(folder, settings.chat_template)
    # First, since the pool takes what is then left of a GPU.
    tower = _load_tower(plan, checkpoint) if config.vision else None
    forward = _load(plan, folder, checkpoint)

    kernels, texts = forward.decoder.kernels, TextReader(folder, text)
    reader = AdapterReader(
        settings.model,
        shards,
        lambda: checkpoint,
        kernels,
        texts,
        forward.adopt,
        settings.max_adapter_bytes,
    )
    _check_adapters(settings, resolver, reader, forward)
    capacity = resources.host_cache_bytes(settings, plan.device) // sharers
    cache = HostCache(reader, worker_pool("loader", 4), capacity)
    library = AdapterLoader(resolver, cache, worker_pool("download", 4))
    max_batch_tokens = settings.max_batch_tokens or (256 if plan.device.type == "cpu" else 4096)
    image_bytes = resources.image_cache_bytes(settings, plan.device) // sharers
    encoder = Encoder(tower, kernels, plan.threads, image_bytes) if tower else None
    return Assembly(
        settings, config, forward, text, library, encoder, plan.threads, max_batch_tokens
    )


def make_scheduler(parts: Assembly) -> Scheduler:
    settings, config, forward = parts.settings, parts.config, parts.forward
    admission = Admission(**{f.name: getattr(settings, f.name) for f in fields(Admission)})
    pace = None
    if settings.prefill_share is None and forward.pool.pages.is_cpu:
        in_layer = sum(p.in_features * p.out_features for p in config.projections if p.layer == 0)
        # A position takes two products, which run at about two thirds of a matmul's rate.
        pace = Pace(in_layer / (3 * config.num_heads * config.head_dim))
    pages, ahead = PageTable(forward.num_pages), forward.side_stream is not None
    return Scheduler(pages, PAGE_TOKENS, parts.max_batch_tokens, admission, pace, ahead)


def _check_adapters(
    settings: Settings, resolver: AdapterResolver, reader: AdapterReader, forward: ModelRunner
) -> None:
    # What it reads is dropped, so the other ranks need not get their parts.
    survey = AdapterCheck(resolver, replace(reader, adopt=itemgetter(0)), forward.num_pages)
    if settings.check_adapters == "warn":
        survey.warn()
    elif settings.check_adapters == "strict":
        with ExitStack() as on_failure:
            on_failure.callback(forward.close)
            survey.require_all()
            on_failure.pop_all()


def _load_tower(plan: RankPlan, checkpoint: Checkpoint) -> Tower:
    """Only the first rank has one."""
    log.info("loading the vision tower")
    use_threads(plan.threads)
    dtype = torch.float32 if plan.device.type == "cpu" else plan.rounding or checkpoint.dtype
    return Tower(checkpoint, plan.device, dtype, plan.rounding)


def _load(plan: RankPlan, folder: Path, checkpoint: Checkpoint) -> ModelRunner:
    with ExitStack() as on_failure:
        if plan.shard.size == 1:
            forward = ModelRunner(*load_rank(plan, checkpoint, Group()))
        else:
            # Imported here, so that one device needs nothing of torch.distributed.
            from loraplex.distributed.leader import Leader
            from loraplex.distributed.workers import Workers

            workers = Workers(plan, folder)
            on_failure.callback(workers.close)
            forward = Leader(*load_rank(plan, checkpoint, workers.group), workers)
        if plan.device.type == "cuda":
            log.info("warming up")
        warm_up(forward)
        on_failure.pop_all()
    return forward
