"""Builds an engine's fixed parts from its settings."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from loraplex.adapters.catalog import Catalog
from loraplex.adapters.reader import AdapterReader
from loraplex.adapters.store import AdapterStore
from loraplex.engine import resources
from loraplex.engine.tokenizer import Tokenizer
from loraplex.errors import InvalidArgumentError
from loraplex.kernels.layout import MAX_GROUP_SIZE, MAX_HEAD_DIM, PageShape, Pool
from loraplex.kernels.probe import check_kernels
from loraplex.models.checkpoint import Checkpoint
from loraplex.models.config import ModelConfig
from loraplex.models.decoder import Decoder
from loraplex.models.download import locate_model
from loraplex.models.families import read_config
from loraplex.models.runner import Runner
from loraplex.models.sampling_params import model_defaults
from loraplex.models.weights import load_weights
from loraplex.parsing import read_object
from loraplex.settings import Settings, format_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    config: ModelConfig
    runner: Runner
    tokenizer: Tokenizer
    adapters: AdapterStore
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    threads: int
    max_batch_tokens: int


def assemble(settings: Settings, device_name: str, sharers: int) -> Assembly:
    catalog = Catalog(settings.adapters)
    device = resources.choose_device(device_name)
    folder = locate_model(settings.model)
    config = read_config(folder)
    _check_heads(config)
    checkpoint = Checkpoint(folder)
    tokenizer = Tokenizer(folder)
    generation = _read_generation_config(folder)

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
    decoder = Decoder(config, load_weights(checkpoint, config, kernels, rounding), kernels)

    page = PageShape(config.num_layers, config.num_kv_heads, config.head_dim, kernels.dtype)
    runner = Runner(
        decoder, _make_pool(page, resources.pool_bytes(settings, device, sharers), device)
    )
    max_batch_tokens = settings.max_batch_tokens or (512 if device.type == "cpu" else 4096)
    if device.type == "cuda":
        log.info("warming up")
        runner.warm_up()
    adapters = AdapterStore(
        catalog,
        AdapterReader(config, kernels, page),
        resources.worker_pool("loader", 4),
        settings.host_cache // sharers,
    )
    return Assembly(
        config,
        runner,
        tokenizer,
        adapters,
        _eos_ids(generation, tokenizer, config.vocab_size),
        model_defaults(generation),
        threads,
        max_batch_tokens,
    )


def _check_heads(config: ModelConfig) -> None:
    if config.head_dim > MAX_HEAD_DIM or config.head_dim % 2:
        raise InvalidArgumentError(
            f"the model's head_dim is {config.head_dim}: it must be even and at most {MAX_HEAD_DIM}"
        )
    if config.num_heads % config.num_kv_heads or config.group_size > MAX_GROUP_SIZE:
        raise InvalidArgumentError(
            f"the model's num_attention_heads ({config.num_heads}) must be 1 to {MAX_GROUP_SIZE} "
            f"times its num_key_value_heads ({config.num_kv_heads})"
        )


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


def _read_generation_config(folder: Path) -> dict[str, Any]:
    """As in transformers, config.json stands in where there is no generation_config.json."""
    path = folder / "generation_config.json"
    if path.exists():
        return read_object(path)
    return {"eos_token_id": read_object(folder / "config.json").get("eos_token_id")}


def _eos_ids(generation: Mapping[str, Any], tokenizer: Tokenizer, vocab: int) -> frozenset[int]:
    listed = generation.get("eos_token_id")
    ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if isinstance(token, int) and 0 <= token < vocab)
