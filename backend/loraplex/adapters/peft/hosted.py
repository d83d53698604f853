"""An adapter's changes to the parts that only a hosted model has: experts, routers, and norms that
stay torch modules."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from loraplex.adapters.peft.config import AdapterConfig
from loraplex.adapters.peft.keys import SavedTensors, finite, wrapper_of
from loraplex.adapters.peft.layers import LayerChanges
from loraplex.kernels.tiling import LoraWeights
from loraplex.layers.adaptation import Feature, ParameterEdit
from loraplex.layers.modules import ExpertBank, Module, TorchModule
from loraplex.runtime.errors import InvalidArgumentError


def add_stacked_deltas(
    bank: ExpertBank, saved: SavedTensors, config: AdapterConfig, layers: LayerChanges
) -> None:
    """For target_parameters, where one pair of matrices holds the deltas of all the experts."""
    name = saved.name(wrapper_of(bank, 0))
    stacks = zip(bank.parameters, (bank.ups, bank.downs), strict=True)
    targeted = [(key, own) for key, own in stacks if config.targets_parameter(f"{name}.{key}")]
    # PEFT wraps the module once for each parameter, so the first is the innermost.
    for depth, (key, modules) in enumerate(reversed(targeted)):
        by_expert = bank.by_expert(modules)
        shape = (bank.size, sum(m.out_features for m in by_expert[0]), modules[0].in_features)
        holder = wrapper_of(bank, depth)
        deltas = config.method.take_stacked_deltas(saved, holder, f"{name}.{key}", shape)
        layers.adapted.append(holder._replace(name=f"{bank.name}.{key}"))
        layers.features |= Feature.EXPERTS
        for own, delta in zip(by_expert, deltas, strict=True):
            _add_in_parts(own, layers.as_stored(delta), layers)


def _add_in_parts(modules: Sequence[Module], delta: LoraWeights, layers: LayerChanges) -> None:
    for module, b in zip(modules, delta.b.chunk(len(modules)), strict=True):
        if module.target in layers.deltas:
            raise InvalidArgumentError(f"it has two deltas for {module.name}. Save it again")
        layers.add_delta(module, replace(delta, b=b))


def read_parameter_edits(
    module: TorchModule, saved: SavedTensors, config: AdapterConfig, layers: LayerChanges
) -> dict[str, ParameterEdit]:
    """By the parameter's name in the module. They share no memory with the adapter's file."""
    edits = {}
    for key, shape in module.shapes.items():
        if (value := layers.take_parameter(module, key, *shape)) is not None:
            edits[key] = ParameterEdit(finite(value.to(torch.float32, copy=True), module), False)
            layers.replaced.append("replaces routers" if module.is_linear else "replaces norms")
        elif config.saves(module.name):
            saved.require(module, f"own {key}")

    # A router was a Linear before transformers 5, so an older config lists it as a module.
    name = saved.name(module)
    is_listed = config.targets(name, ()) and saved.peek(module, "A") is not None
    if module.is_linear and (is_listed or config.targets_parameter(f"{name}.weight")):
        if config.invocation or "weight" in edits:
            raise InvalidArgumentError(
                f"it has a LoRA on the router {module.name}, which is not implemented beside an "
                "invocation or a saved copy of that router. Train it without that target"
            )
        shape = (1, *module.shapes["weight"])
        key = name if is_listed and not config.target_parameters else f"{name}.weight"
        (delta,) = config.method.take_stacked_deltas(saved, module, key, shape)
        product = delta.scale * delta.b.float() @ delta.a.float()
        edits["weight"] = ParameterEdit(finite(product, module), True)
        layers.adapted.append(module)
        layers.replaced.append("adapts routers")
    return edits
