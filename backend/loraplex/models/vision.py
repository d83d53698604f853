"""Describes a vision tower and its connector, by building transformers' own without weights."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights

from loraplex.layers.modules import TorchModule

PREFIX = "model."


@dataclass(frozen=True)
class Vision:
    config: dict[str, Any]  # transformers', of the whole model
    text_module: str  # what that model calls its language model
    modules: tuple[TorchModule, ...]


def describe_vision(config: Any, text_module: str) -> Vision:
    """`config` is transformers', and `text_module` what its model calls the language model."""
    with torch.device("meta"):
        model = build_vision_model(config, text_module)
    modules: list[TorchModule] = []
    for path, module in model.named_modules(prefix=PREFIX[:-1]):
        shapes = {name: tuple(p.shape) for name, p in module.named_parameters(recurse=False)}
        if usual := {name: shapes.pop(name) for name in ("weight", "bias") if name in shapes}:
            modules.append(TorchModule(path, isinstance(module, nn.Linear), usual))
        modules += [TorchModule(f"{path}.{name}", False, {"": shapes[name]}) for name in shapes]
    return Vision(config.to_dict(), text_module, tuple(modules))


def build_vision_model(config: Any, text_module: str) -> Any:
    """The whole model but its language model, with its weights unset."""
    config = copy.deepcopy(config)
    text = config.text_config
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    with no_init_weights():
        model = transformers.AutoModel.from_config(config, dtype=torch.float32)
    delattr(model, text_module)
    return model.eval().requires_grad_(False)
