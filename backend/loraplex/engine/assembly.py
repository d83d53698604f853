"""Builds an engine's fixed parts from its settings."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from operator import itemgetter
from pathlib import Path

import torch

from loraplex.adapters.cache.host_cache import HostCache
from loraplex.adapters.cache.loader import AdapterLoader
from loraplex.adapters.cache.resolver import AdapterResolver
from loraplex.adapters.peft.reader import AdapterReader
from loraplex.adapters.peft.readouts import ReadoutReader
from loraplex.adapters.peft.text import TextReader
from loraplex.engine.adapter_check import AdapterCheck
from loraplex.engine.cost_meter import costs_of
from loraplex.inputs.checks import Capacity
from loraplex.inputs.intake import Intake
from loraplex.kernels.layout import PAGE_TOKENS
from loraplex.layers.sharding import Group
from loraplex.loading.checkpoint import Checkpoint
from loraplex.loading.download import locate_model
from loraplex.loading.formats.dense import Dense
from loraplex.loading.formats.int8 import W8a8
from loraplex.loading.nf4 import as_served
from loraplex.models.choice import read_spec
from loraplex.models.spec import ModelSpec
from loraplex.multimodal.cpu_modules import CpuModules
from loraplex.multimodal.encoder import Encoder
from loraplex.multimodal.tower import Tower
from loraplex.registry.opening import open_registry
from loraplex.runner import resources
from loraplex.runner.model_runner import ModelRunner
from loraplex.runner.rank import RankPlan, load_rank
from loraplex.runner.step import warm_up
from loraplex.runtime.settings import Settings
from loraplex.runtime.threads import use_threads, worker_pool
from loraplex.scheduling.admission import Admission, Pace
from loraplex.scheduling.kv_layout import KvLayout
from loraplex.scheduling.pages import PageTable
from loraplex.scheduling.scheduler import Scheduler
from loraplex.scheduling.shares import Shares
from loraplex.text.tokenizer import TextRules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    settings: Settings
    spec: ModelSpec
    runner: ModelRunner
    intake: Intake
    scheduler: Scheduler
    threads: int  # of each rank
    weight_format: str | None  # the checkpoint's own quantisation


def assemble(
    settings: Settings,
    device_name: str,
    sharers: int,
    on_adapter_dropped: Callable[[str], None],
    is_busy: Callable[[], bool],
) -> Assembly:
    """Loads the model. Any thread may call the callbacks: the first with the digest of an adapter
    that leaves the host cache, and the second to ask whether the engine has samples to run."""
    resolver = AdapterResolver(open_registry(settings), settings.adapter, settings.allow_hub)
    spec = read_spec(locate_model(settings.model, weights=False), settings)
    shards = spec.shards(settings.tensor_parallel)
    devices = resources.choose_devices(device_name, len(shards))
    plan = RankPlan(settings, spec, shards[0], devices, sharers)
    folder = locate_model(settings.model)
    checkpoint = Checkpoint(folder, spec)
    text = TextRules.read(folder, settings.chat_template, settings.trust_remote_code)
    # First, since the pool takes what is then left of a GPU.
    tower = _load_tower(plan, checkpoint, text)
    runner = _load(plan, folder, checkpoint)
    kernels, spec = runner.rank.kernels, runner.rank.spec
    if spec.state and (settings.prefix_cache == "on" or settings.draft_tokens):
        if spec.kind == "decoder":
            log.warning("the prefix cache and drafts are off, because the model runs by sequence")
        settings = replace(settings, prefix_cache="off", draft_tokens=None)

    reader = AdapterReader(
        settings.model,
        spec,
        shards,
        lambda: runner.rank.base,
        kernels,
        TextReader(folder, text),
        ReadoutReader(folder, spec, lambda: runner.rank.base),
        runner.adopt,
        settings.max_adapter_bytes,
        settings.quantize,
    )
    _check_adapters(settings, resolver, reader, runner)
    host_bytes = resources.host_cache_bytes(settings, plan.device) // sharers
    cache = HostCache(reader, worker_pool("loader", 4), host_bytes, on_adapter_dropped)
    adapters = AdapterLoader(resolver, cache, worker_pool("download", 4))

    image_bytes = resources.image_cache_bytes(settings, plan.device) // sharers
    encoder = Encoder(tower, kernels, plan.threads, image_bytes, is_busy) if tower else None
    page_bytes = runner.pool.page.num_bytes
    state_pages = -(-spec.state.fixed_bytes // page_bytes) if spec.state else 0
    scheduler = _make_scheduler(settings, spec, runner)
    capacity = Capacity(
        *(spec.context_length, runner.num_pages, page_bytes),
        *(scheduler.layout, scheduler.max_batch_tokens, state_pages),
    )
    intake = Intake(
        settings,
        capacity,
        spec,
        text,
        reader.readouts.base_tasks,
        adapters,
        encoder,
        kernels,
        plan.threads,
    )
    method = scheme.method if (scheme := checkpoint.stored.scheme) else None
    return Assembly(settings, spec, runner, intake, scheduler, plan.threads, method)


def _make_scheduler(settings: Settings, spec: ModelSpec, runner: ModelRunner) -> Scheduler:
    is_cpu, pace = runner.pool.pages.is_cpu, None
    budget = settings.max_batch_tokens or (256 if is_cpu else 4096)
    admission = Admission(**{f.name: getattr(settings, f.name) for f in fields(Admission)})
    shares = Shares(costs_of(spec, runner.pool), budget)
    if settings.prefill_share is None and is_cpu:
        # A position takes two products, which run at about two thirds of a matmul's rate.
        pace = Pace(spec.projection_size / (3 * spec.attention_width))
    pages, uploads_ahead = PageTable(runner.num_pages), runner.side_stream is not None
    layout = KvLayout(PAGE_TOKENS, spec.kv_groups.windows)
    return Scheduler(pages, layout, budget, admission, shares, pace, uploads_ahead)


def _check_adapters(
    settings: Settings, resolver: AdapterResolver, reader: AdapterReader, runner: ModelRunner
) -> None:
    # What it reads is dropped, so the other ranks need not get their parts.
    check = AdapterCheck(resolver, replace(reader, adopt=itemgetter(0)), runner.num_pages)
    is_remote = resolver.registry is not None and resolver.registry.is_remote
    if settings.check_adapters == "warn" and not is_remote:
        check.warn()
    elif settings.check_adapters == "strict":
        with ExitStack() as on_failure:
            on_failure.callback(runner.close)
            check.require_all()
            on_failure.pop_all()


def _load_tower(plan: RankPlan, checkpoint: Checkpoint, text: TextRules) -> Tower | None:
    """Only the first rank has one. A hosted model's folder may lack what pictures need."""
    spec, vision = plan.spec, plan.spec.vision
    names = (module.parameter(kind) for module in spec.vision_modules for kind in module.shapes)
    has_weights = spec.implementation == "native" or any(name in checkpoint for name in names)
    if not (vision and text.tokenizer.processor and has_weights):
        if vision or spec.lacks_pictures:
            log.warning("this %s model is served for text only", spec.family)
        return None
    log.info("loading the vision tower")
    use_threads(plan.threads)
    dtype = torch.float32 if plan.device.type == "cpu" else plan.rounding or checkpoint.dtype
    weights = as_served(checkpoint, spec, plan.settings.quantize, plan.device)
    on_cpu = None
    if plan.device.type == "cpu" and plan.settings.kernels in ("auto", "cpu"):
        on_cpu = CpuModules(W8a8() if plan.settings.quantize == "w8a8" else Dense(plan.rounding))
    return Tower(vision, weights, plan.device, dtype, plan.rounding, on_cpu)


def _load(plan: RankPlan, folder: Path, checkpoint: Checkpoint) -> ModelRunner:
    with ExitStack() as on_failure:
        if plan.shard.size == 1:
            runner = ModelRunner(load_rank(plan, checkpoint, Group()))
        else:
            # Imported here, so that one device needs nothing of torch.distributed.
            from loraplex.distributed.leader import Leader
            from loraplex.distributed.workers import Workers

            workers = Workers(plan, folder)
            on_failure.callback(workers.close)
            runner = Leader(load_rank(plan, checkpoint, workers.group), workers)
        if plan.device.type == "cuda":
            log.info("warming up")
        warm_up(runner)
        on_failure.pop_all()
    return runner
