"""Describes a vision tower and its connector, by building transformers' own without weights."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import nn

from loraplex.layers.modules import TorchModule
from loraplex.models.skeleton import load_state, placeholder
from loraplex.models.vision_families import HOSTED_VISION_FAMILIES

PREFIX = "model."


@dataclass(frozen=True)
class Vision:
    """See VisionFamily for the last three fields."""

    config: dict[str, Any]  # transformers', of the whole model
    parts: tuple[str, ...]  # that model's children, without its language model
    modules: tuple[TorchModule, ...]
    has_coordinates: bool = False
    bidirectional: str = "none"
    types_argument: str = ""

    def is_bidirectional(self, window: int | None) -> bool:
        """Whether a picture's tokens see each other in a layer with that window."""
        return self.bidirectional == "all" or (self.bidirectional == "sliding" and bool(window))


def describe_vision(config: Any, text_module: str) -> Vision:
    """`config` is transformers', and `text_module` what its model calls the language model."""
    model = _skeleton(config)
    return _describe(model, [name for name, _ in model.named_children() if name != text_module])


def describe_hosted_vision(model: Any) -> Vision | None:
    family, config = HOSTED_VISION_FAMILIES.get(model.config.model_type), model.config
    if family is None or getattr(config, "vision_config", None) is None:
        return None
    is_on = getattr(config.text_config, "use_bidirectional_attention", None) == "vision"
    return replace(
        _describe(model.base_model, family.parts),
        has_coordinates=family.has_coordinates,
        bidirectional=family.bidirectional if is_on or family.bidirectional == "all" else "none",
        types_argument=family.types_argument,
    )


def build_vision_model(vision: Vision) -> Any:
    """Only the tower and its connector, with placeholders for the tensors of its state dict."""
    skeleton = _skeleton(transformers.AutoConfig.for_model(**copy.deepcopy(vision.config)))
    state = {name: placeholder(like, torch.float32) for name, like in skeleton.state_dict().items()}
    model = load_state(skeleton, state, torch.float32)
    for name in [name for name, _ in model.named_children() if name not in vision.parts]:
        delattr(model, name)
    return model


def _skeleton(config: Any) -> Any:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config, dtype=torch.float32)


def _describe(model: Any, parts: Collection[str]) -> Vision:
    own = model.named_parameters(recurse=False)  # such as LLaVA-NeXT's image_newline
    modules = [TorchModule(PREFIX + name, False, {"": tuple(p.shape)}) for name, p in own]
    for part in parts:
        for path, module in getattr(model, part).named_modules(prefix=PREFIX + part):
            shapes = {name: tuple(p.shape) for name, p in module.named_parameters(recurse=False)}
            if usual := {name: shapes.pop(name) for name in ("weight", "bias") if name in shapes}:
                modules.append(TorchModule(path, isinstance(module, nn.Linear), usual))
            modules += [TorchModule(f"{path}.{name}", False, {"": shapes[name]}) for name in shapes]
    return Vision(model.config.to_dict(), tuple(parts), tuple(modules))
