"""A hosted model's matrices by module: first in transformers' tensors, and then in packed form."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear
from loraplex.layers.modules import Module
from loraplex.models.hosted.inventory import matrix_of, stack_of
from loraplex.models.spec import ModelSpec

_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("dtype", "device", "shape", "ndim")),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.is_floating_point),
}


class HostedWeights:
    """The `BaseWeights` of a loaded transformers model. Safe to read from any thread."""

    def __init__(self, model: Any, spec: ModelSpec, kernels: Kernels) -> None:
        self._kernels = kernels
        self._weights: dict[str, Callable[[], torch.Tensor]] = {}
        self._biases: dict[str, torch.Tensor | None] = {}
        for module, weight, bias in matrices(model, spec):
            self._weights[module.name] = partial(_narrowed, weight)
            self._biases[module.name] = bias
        self.is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight

    def weight(self, module: Module) -> torch.Tensor:
        return self._weights[module.name]()

    def bias(self, module: Module) -> torch.Tensor | None:
        bias = self._biases[module.name]
        return None if bias is None else bias.cpu()

    def read(self, name: str, *shape: int) -> torch.Tensor:
        raise KeyError(f"a hosted model's {name} is not read by name")

    def now_packed(self, modules: list[Module], linear: Linear) -> None:
        """Lets go of the modules' tensors. From now on they are unpacked from `linear`."""
        start = 0
        for module, width in zip(modules, linear.widths, strict=True):
            self._weights[module.name] = partial(self._unpack, linear, start, start + width)
            start += width

    def _unpack(self, linear: Linear, start: int, end: int) -> torch.Tensor:
        rows = torch.arange(start, end, device=self._kernels.device)
        matrix = self._kernels.embed(linear.weight, rows)
        return (matrix if linear.scales is None else matrix * linear.scales[rows, None]).cpu()


def matrices(
    model: Any, spec: ModelSpec
) -> Iterator[tuple[Module, torch.Tensor, torch.Tensor | None]]:
    """Each module of the spec, with views of its [out, in] weight and its bias in the model."""
    for module in spec.all_modules:
        if module.kind != "expert":
            own = model.get_submodule(module.name)
            yield module, matrix_of(own), getattr(own, "bias", None)
    for bank in spec.experts:
        experts = model.get_submodule(bank.name)
        for parameter, modules in zip(bank.parameters, (bank.ups, bank.downs), strict=True):
            stack, width = stack_of(experts, parameter), modules[0].out_features
            for index, module in enumerate(modules):
                expert, part = divmod(index, len(modules) // bank.size)
                rows = slice(part * width, (part + 1) * width)
                biases = getattr(experts, f"{parameter}_bias") if module.has_bias else None
                yield module, stack[expert, rows], None if biases is None else biases[expert, rows]


class LazyWeight(torch.Tensor):
    """Takes the place of a weight that has been packed.

    Model code often asks a weight for its dtype or device, which costs nothing here. The few
    weights whose values it reads are unpacked on first use, and kept.
    """

    _read: Callable[[], torch.Tensor]

    @classmethod
    def like(cls, weight: torch.Tensor, read: Callable[[], torch.Tensor]) -> "LazyWeight":
        lazy = weight.new_full((), torch.nan).expand(weight.shape).as_subclass(cls)
        device, dtype = weight.device, weight.dtype
        lazy._read = cache(lambda: read().to(device, dtype))
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
            args, kwargs = tree_map_only(cls, lambda lazy: lazy._read(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _narrowed(weight: torch.Tensor) -> torch.Tensor:
    """In 16 bits if that loses nothing, as for a checkpoint that was stored so."""
    if weight.dtype == torch.float32:
        for dtype in (torch.bfloat16, torch.float16):
            if torch.equal(weight[:1].to(dtype), weight[:1]):
                narrow = weight.to(dtype)
                if torch.equal(narrow, weight):
                    return narrow
    return weight
