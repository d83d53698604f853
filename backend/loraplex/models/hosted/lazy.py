"""Stands in for the matrices of a transformers model, and reads each one only when it is used."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from loraplex.layers.modules import Module
from loraplex.models.protocol import WeightLoader

_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("dtype", "device", "shape", "ndim")),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.is_floating_point),
}


class LazyWeight(torch.Tensor):
    """Model code often asks a weight for its dtype or device, which costs nothing here."""

    read: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
            args, kwargs = tree_map_only(cls, lambda lazy: lazy.read(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class LazyWeights:
    """Gives a model the values that will be served, so that its plain forward pass can run."""

    def __init__(self, model: Any, loader: WeightLoader) -> None:
        self._model, self._loader, spec = model, loader, loader.spec
        # Two, because a mixture goes back and forth between its stacks.
        self._read = lru_cache(2)(self._join)
        for module in spec.own_modules:
            if module.kind != "expert":
                own = model.get_submodule(module.name)
                self._replace(own, "weight", (module,), module.transposed)
        for name in spec.embedding_copies:
            self._replace(model.get_submodule(name), "weight", (spec.embedding,), False)
        for bank in spec.experts:
            own = model.get_submodule(bank.name)
            for parameter, modules in zip(bank.parameters, (bank.ups, bank.downs), strict=True):
                self._replace(own, parameter, modules, own.is_transposed)

    def keep(self) -> None:
        """Call it once the model is rewired. The few weights that its code still reads are kept."""
        self._read = cache(self._join)

    def make_real(self) -> None:
        for module in self._model.modules():
            for name, own in module._parameters.items():
                if isinstance(own, LazyWeight):
                    module._parameters[name] = torch.nn.Parameter(own.read(), requires_grad=False)

    def _replace(
        self, owner: Any, parameter: str, modules: Sequence[Module], transposed: bool
    ) -> None:
        shape, kernels = owner._parameters[parameter].shape, self._loader.kernels
        nothing = torch.full((), torch.nan, dtype=kernels.dtype, device=kernels.device)
        lazy = owner._parameters[parameter] = nothing.expand(shape).as_subclass(LazyWeight)
        lazy.read = partial(self._value, _Parts(modules, shape[:-2], transposed))

    def _value(self, parts: "_Parts") -> torch.Tensor:
        return self._read(parts)

    def _join(self, parts: "_Parts") -> torch.Tensor:
        first, *others = (self._loader.served(module) for module in parts.modules)
        joined = torch.cat([first, *others]) if others else first
        joined = joined.view(*parts.leading, -1, joined.shape[1]) if parts.leading else joined
        return joined.transpose(-1, -2) if parts.transposed else joined


class _Parts:
    """The modules that make up one parameter. It is hashed by identity, which is quick."""

    def __init__(self, modules: Sequence[Module], leading: Sequence[int], transposed: bool) -> None:
        self.modules, self.leading, self.transposed = modules, leading, transposed
