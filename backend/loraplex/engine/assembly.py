"""Builds an engine's fixed parts from its settings."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from operator import itemgetter
from pathlib import Path

import torch

from loraplex.adapters.catalog import Catalog
from loraplex.adapters.library import Library
from loraplex.adapters.reader import AdapterReader
from loraplex.adapters.store import AdapterStore
from loraplex.adapters.text import TextReader
from loraplex.engine.survey import Survey
from loraplex.images.encoder import Encoder
from loraplex.kernels.layout import PAGE_TOKENS
from loraplex.models.checkpoint import Checkpoint
from loraplex.models.config import ModelConfig
from loraplex.models.download import locate_model
from loraplex.models.families import read_config
from loraplex.models.forward import Forward
from loraplex.models.runner import warm_up
from loraplex.models.sharding import Group, Shard
from loraplex.models.tokenizer import TextRules
from loraplex.models.tower import Tower
from loraplex.ranks import resources
from loraplex.ranks.loading import RankPlan, load_rank
from loraplex.scheduling.admission import Admission, Pace
from loraplex.scheduling.pages import PageTable
from loraplex.scheduling.scheduler import Scheduler
from loraplex.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    settings: Settings
    config: ModelConfig
    forward: Forward
    text: TextRules
    adapters: Library
    encoder: Encoder | None  # for a vision-language model
    threads: int  # of each rank
    max_batch_tokens: int


def assemble(settings: Settings, device_name: str, sharers: int) -> Assembly:
    catalog = Catalog(settings.adapters, settings.adapter, settings.allow_hub)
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
    _check_adapters(settings, catalog, reader, forward)
    capacity = resources.host_cache_bytes(settings, plan.device) // sharers
    store = AdapterStore(reader, resources.worker_pool("loader", 4), capacity)
    library = Library(catalog, store, resources.worker_pool("download", 4))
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
    settings: Settings, catalog: Catalog, reader: AdapterReader, forward: Forward
) -> None:
    # What it reads is dropped, so the other ranks need not get their parts.
    survey = Survey(catalog, replace(reader, adopt=itemgetter(0)), forward.num_pages)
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
    resources.use_threads(plan.threads)
    dtype = torch.float32 if plan.device.type == "cpu" else plan.rounding or checkpoint.dtype
    return Tower(checkpoint, plan.device, dtype, plan.rounding)


def _load(plan: RankPlan, folder: Path, checkpoint: Checkpoint) -> Forward:
    with ExitStack() as on_failure:
        if plan.shard.size == 1:
            forward = Forward(*load_rank(plan, checkpoint, Group()))
        else:
            # Imported here, so that one device needs nothing of torch.distributed.
            from loraplex.ranks.leader import Leader
            from loraplex.ranks.workers import Workers

            workers = Workers(plan, folder)
            on_failure.callback(workers.close)
            forward = Leader(*load_rank(plan, checkpoint, workers.group), workers)
        if plan.device.type == "cuda":
            log.info("warming up")
        warm_up(forward)
        on_failure.pop_all()
    return forward
