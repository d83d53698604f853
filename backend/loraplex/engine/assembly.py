"""Builds an engine's fixed parts from its settings."""

import logging
from dataclasses import dataclass

import torch

from loraplex.adapters.catalog import Catalog
from loraplex.adapters.library import Library
from loraplex.adapters.reader import AdapterReader
from loraplex.adapters.store import AdapterStore
from loraplex.adapters.text import TextReader
from loraplex.engine import resources
from loraplex.errors import InvalidArgumentError
from loraplex.kernels.layout import PageShape, Pool
from loraplex.kernels.probe import check_kernels
from loraplex.models.checkpoint import Checkpoint
from loraplex.models.config import ModelConfig
from loraplex.models.decoder import Decoder
from loraplex.models.download import locate_model
from loraplex.models.families import read_config
from loraplex.models.runner import Runner
from loraplex.models.tokenizer import TextRules
from loraplex.models.weights import load_weights
from loraplex.settings import Settings, format_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    config: ModelConfig
    runner: Runner
    text: TextRules
    adapters: Library
    threads: int
    max_batch_tokens: int


def assemble(settings: Settings, device_name: str, sharers: int) -> Assembly:
    catalog = Catalog(settings.adapters, settings.adapter, settings.allow_hub)
    device = resources.choose_device(device_name)
    folder = locate_model(settings.model)
    config = read_config(folder)
    checkpoint = Checkpoint(folder, config)
    text = TextRules.read(folder)

    threads = max(1, (settings.threads or resources.count_cores()) // sharers)
    resources.use_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    rounding = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    kernels = resources.choose_kernels(
        settings.kernels, device, rounding or checkpoint.dtype, threads
    )
    log.info("compiling and checking the %s kernels", kernels.name)
    check_kernels(kernels, config.num_heads, config.num_kv_heads, config.head_dim)
    decoder = Decoder(config, load_weights(checkpoint, kernels, rounding), kernels)

    page = PageShape(config.num_layers, config.num_kv_heads, config.head_dim, kernels.dtype)
    runner = Runner(
        decoder, _make_pool(page, resources.pool_bytes(settings, device, sharers), device)
    )
    max_batch_tokens = settings.max_batch_tokens or (512 if device.type == "cpu" else 4096)
    if device.type == "cuda":
        log.info("warming up")
        runner.warm_up()
    reader = AdapterReader(
        settings.model, config, lambda: checkpoint, kernels, page, TextReader(folder, text)
    )
    capacity = resources.host_cache_bytes(settings, device) // sharers
    store = AdapterStore(reader, resources.worker_pool("loader", 4), capacity)
    library = Library(catalog, store, resources.worker_pool("download", 4))
    resources.return_freed_memory()
    return Assembly(config, runner, text, library, threads, max_batch_tokens)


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
