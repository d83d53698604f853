"""Turns an adapter's folder into tiles for the pool, using every tensor or refusing it all."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from loraplex.adapters.config import CONFIG_FILE, AdapterConfig, parse_config
from loraplex.errors import InvalidArgumentError
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import PageShape
from loraplex.kernels.tiling import LoraWeights, TiledAdapter, tile_adapter
from loraplex.models.config import ModelConfig
from loraplex.parsing import parse_object

WEIGHTS_FILE = "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapter:
    digest: str  # of its files' content, which is its identity
    tiled: TiledAdapter


class AdapterReader:
    def __init__(self, model: ModelConfig, kernels: Kernels, page: PageShape) -> None:
        self._model = model
        self._kernels = kernels
        self._page = page

    def read(self, folder: Path) -> Adapter:
        # Read, not mapped: a mapped file that is overwritten would crash the process.
        config_bytes = _read_file(folder / CONFIG_FILE)
        config = parse_config(parse_object(config_bytes, CONFIG_FILE))
        weights_bytes = _read_file(folder / WEIGHTS_FILE)
        try:
            tensors = safetensors.torch.load(weights_bytes)
        except (safetensors.SafetensorError, KeyError) as error:
            raise InvalidArgumentError(f"{WEIGHTS_FILE} is cut off or damaged ({error})") from None
        digest = hashlib.sha256(config_bytes)
        digest.update(weights_bytes)
        tiled = tile_adapter(self._match(config, tensors), self._model.num_targets, self._page)
        return Adapter(digest.hexdigest(), tiled)

    def _match(
        self, config: AdapterConfig, tensors: dict[str, torch.Tensor]
    ) -> dict[int, LoraWeights]:
        weights = {}
        for module in self._model.projections():
            if config.targets(module.name):
                key = f"base_model.model.{module.name}"
                a = self._take(tensors, f"{key}.lora_A.weight", config.rank, module.in_features)
                b = self._take(tensors, f"{key}.lora_B.weight", module.out_features, config.rank)
                if a.dtype != b.dtype:
                    a, b = a.float(), b.float()
                weights[module.target] = LoraWeights(a, b, config.alpha / config.rank)
        if tensors:
            raise InvalidArgumentError(
                f"{len(tensors)} of its tensors would go unused, such as {min(tensors)}. Only "
                "lora_A and lora_B of the projections in its target_modules are supported"
            )
        if not weights:
            raise InvalidArgumentError("its target_modules match no projection of this model")
        return weights

    def _take(self, tensors: dict[str, torch.Tensor], key: str, *shape: int) -> torch.Tensor:
        tensor = tensors.pop(key, None)
        if tensor is None:
            raise InvalidArgumentError(f"its target_modules call for {key}, which is missing")
        if tensor.shape != shape:
            raise InvalidArgumentError(
                f"{key} is {list(tensor.shape)}, where this model and its rank need {list(shape)}"
            )
        if not tensor.is_floating_point():
            raise InvalidArgumentError(f"{key} is {tensor.dtype}, not floating point")
        tensor = tensor.to(self._kernels.storage_dtype(tensor.dtype))
        if not tensor.isfinite().all():
            raise InvalidArgumentError(f"{key} holds NaN or infinity, as {tensor.dtype}")
        return tensor


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path.name}: {error.strerror}") from None
