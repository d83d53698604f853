"""Random adapters in PEFT's format, written directly because PEFT would load the base model."""

import json
from functools import cache
from pathlib import Path

import safetensors.torch
import torch

from loraplex.models.choice import read_spec

_read_spec = cache(read_spec)


def write_adapter(folder: Path, model: Path, rank: int, seed: int) -> None:
    """Alpha is twice the rank, on all seven projections, in bf16."""
    generator = torch.Generator().manual_seed(seed)
    tensors, targets = {}, set()
    for module in _read_spec(model).projections:
        targets.add(module.name.rpartition(".")[2])
        shapes = {"A": (rank, module.in_features), "B": (module.out_features, rank)}
        for side, shape in shapes.items():
            values = 0.02 * torch.randn(shape, generator=generator)
            tensors[f"base_model.model.{module.name}.lora_{side}.weight"] = values.bfloat16()
    folder.mkdir(parents=True)
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(
        json.dumps(config | {"r": rank, "lora_alpha": 2 * rank})
    )


def link_adapter(folder: Path, source: Path, alpha: float) -> None:
    """Shares a weights file on disk. Its own alpha makes it a distinct adapter in memory."""
    folder.mkdir(parents=True)
    (folder / "adapter_model.safetensors").hardlink_to(source / "adapter_model.safetensors")
    config = json.loads((source / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": alpha}))
