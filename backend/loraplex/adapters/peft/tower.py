"""An adapter's changes to a vision tower and its connector."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch

from loraplex.adapters.peft.config import AdapterConfig
from loraplex.adapters.peft.keys import SavedTensors, finite
from loraplex.adapters.peft.layers import LayerChanges
from loraplex.adapters.peft.methods.vectors import Beft, Ia3
from loraplex.layers.modules import TorchModule
from loraplex.models.protocol import BaseWeights
from loraplex.models.vision import Vision
from loraplex.multimodal.tower import TowerEdit
from loraplex.runtime.errors import InvalidArgumentError


def read_tower_edit(
    saved: SavedTensors,
    config: AdapterConfig,
    vision: Vision | None,
    base: Callable[[], BaseWeights],
    layers: LayerChanges,
) -> TowerEdit | None:
    """The result shares no memory with the adapter's file.

    With no tensor for the tower there is no change, whatever the targets match: PEFT would give
    those modules a fresh LoRA, whose delta is zero.
    """
    if vision is None or not saved.has_any(vision.modules):
        return None
    if isinstance(config.method, Ia3 | Beft):
        raise InvalidArgumentError("its method is not implemented for a vision tower")
    deltas, gains, parameters = {}, {}, {}
    for module in vision.modules:

        def own(tensor: torch.Tensor, module: TorchModule = module) -> torch.Tensor:
            return finite(tensor.clone(memory_format=torch.contiguous_format), module)

        for kind, shape in module.shapes.items():
            name = module.parameter(kind)
            value = layers.take_parameter(module, kind or "weight", *shape)
            if value is None and config.saves(module.name):
                saved.require(module, f"own {kind or 'weight'}")
            if value is not None and not torch.equal(
                value.float(), base().read(name, *shape).float()
            ):
                parameters[name] = own(value)
                layers.replaced.append("replaces weights of the vision tower or the connector")

        shape = module.shapes.get("weight", ())
        if not module.is_linear and len(shape) < 3:
            if saved.peek(module, "A") is not None:
                raise InvalidArgumentError(
                    f"it has a LoRA on {module.name}, and in a vision tower only linear modules "
                    "and convolutions are implemented. Train it without that target"
                )
        elif (module.is_linear or saved.peek(module, "A") is not None) and (
            lora := layers.take_delta(module, math.prod(shape[1:]), shape[0])
        ):
            if config.invocation:
                raise InvalidArgumentError(
                    f"it is an activated LoRA on {module.name}, where there are no tokens to "
                    "activate it. Train it without the vision tower and the connector"
                )
            bias = None if lora.bias is None else own(lora.bias)
            name = module.parameter("weight")
            read = partial(_weight, name, shape, parameters, base)
            if not module.is_linear:  # merged, and a DoRA's magnitude is left over and refused
                if bias is not None:
                    raise InvalidArgumentError(
                        f"it sets lora_bias on the convolution {module.name}: not implemented"
                    )
                delta = lora.scale * lora.b.float() @ lora.a.float()
                parameters[name] = own(read().float() + delta.view(shape))
                layers.replaced.append("adapts a convolution")
                continue
            deltas[module.name] = replace(lora, a=own(lora.a), b=own(lora.b), bias=bias)
            if (gain := layers.take_gain(module, lora, read)) is not None:
                gains[module.name] = own(gain)
    return TowerEdit(deltas, gains, parameters) if deltas or parameters else None


def _weight(
    name: str,
    shape: tuple[int, ...],
    replaced: Mapping[str, torch.Tensor],
    base: Callable[[], BaseWeights],
) -> torch.Tensor:
    return replaced[name] if name in replaced else base().read(name, *shape)
