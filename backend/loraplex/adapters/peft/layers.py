"""An adapter's changes to projections and norms, as deltas, gains and shifts by target."""

from collections.abc import Callable
from itertools import accumulate

import torch

from loraplex.adapters.peft.config import AdapterConfig
from loraplex.adapters.peft.keys import SavedTensors
from loraplex.adapters.peft.methods.interface import Target
from loraplex.adapters.peft.options import MERGE
from loraplex.kernels.tiling import LoraWeights
from loraplex.layers.adaptation import Feature
from loraplex.layers.coded import Matrix
from loraplex.layers.modules import AnyModule, Module, TorchModule
from loraplex.models.protocol import BaseWeights
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError


class LayerChanges:
    def __init__(
        self,
        saved: SavedTensors,
        config: AdapterConfig,
        model: ModelSpec,
        base: Callable[[], BaseWeights],
        storage_dtype: Callable[[torch.dtype], torch.dtype],
    ) -> None:
        self._saved, self._config, self._model = saved, config, model
        self._base, self._storage_dtype = base, storage_dtype
        self.deltas: dict[int, LoraWeights] = {}
        self.affines: dict[int, torch.Tensor] = {}
        self.features = Feature(0)
        self.adapted: list[AnyModule] = []
        self.replaced: list[str] = []  # what keeps it from being a sum of deltas

    def take_delta(
        self, module: AnyModule, in_features: int, out_features: int, tied_rank: int | None = None
    ) -> LoraWeights | None:
        """Returns the module's delta in the back end's dtype, or None if it has none.

        `tied_rank` is the embedding's, for a head that shares the embedding's delta.
        """
        if not self._is_target(module, by_tensors=self._config.is_mlx or bool(tied_rank)):
            return None
        self.adapted.append(module)
        method = self._config.method
        if module.kind in ("embedding", "lm_head") and not method.ADAPTS_TABLES:
            raise InvalidArgumentError(f"its method is not implemented for {module.name}. {MERGE}")
        delta = method.take_delta(self._target(module, out_features, in_features, tied_rank))
        return None if delta is None else self.as_stored(delta)

    def as_stored(self, delta: LoraWeights) -> LoraWeights:
        """In the dtype that the back end keeps it in."""
        a, b, bias = delta.a, delta.b, delta.bias
        dtype = self._storage_dtype(a.dtype if a.dtype == b.dtype else torch.float32)
        if a.dtype == b.dtype == dtype and bias is None:
            return delta
        return LoraWeights(
            a.to(dtype), b.to(dtype), delta.scale, bias if bias is None else bias.to(dtype)
        )

    def take_gain(
        self, module: AnyModule, delta: LoraWeights | None, base: Callable[[], torch.Tensor]
    ) -> torch.Tensor | None:
        """Returns the factor for each output of a target module, or None if it has none."""
        method = self._config.method
        if (gain := method.take_gain(self._saved, module, delta, base)) is not None:
            self.replaced.append(method.GAIN_NAME)
        return gain

    def add_projection(self, module: Module) -> None:
        self._drop_base_copy(module)
        delta, gain = self.take_delta(module, module.in_features, module.out_features), None
        if delta is not None:
            self.features |= Feature.EXPERTS if module.kind == "expert" else Feature.PROJECTIONS
            self.add_delta(module, delta)
        method, shift = self._config.method, None
        if module in self.adapted[-1:]:
            gain = self.take_gain(module, delta, lambda: self._base().weight(module))
            target = self._target(module, module.out_features, module.in_features)
            shift = method.take_shift(target)
            if (factors := method.take_input_gain(target)) is not None:
                self._add_input_gain(module, factors)
        # y = W x + b before this, and must become gain * (W x + delta) + the adapter's b.
        bias = old = None
        if module.has_bias:
            bias = self._saved.take(module, "base bias", module.out_features)
            if bias is not None or gain is not None:
                old = self._base().bias(module)
        if bias is not None and old is not None and torch.equal(bias.float(), old.float()):
            bias = None
        if gain is None and bias is None and shift is None:
            return
        if gain is None:
            self.replaced.append("replaces biases")
        self.features |= Feature.RESCALED
        gain = torch.ones(module.out_features) if gain is None else gain
        shift = 0 * gain if shift is None else shift
        if old is not None:
            own = old if bias is None else bias
            shift = shift + (gain * own if method.GAIN_COVERS_BIAS else own) - gain * old
        self.add_affine(module, gain, shift)

    def merged(self, module: TorchModule, weight: torch.Tensor) -> torch.Tensor:
        """That matrix with the adapter's changes, for a small module that only its requests use."""
        method = self._config.method
        target = Target(self._saved, module, len(weight), weight.shape[1], lambda: weight)
        delta = method.take_delta(target)
        gain = method.take_gain(self._saved, module, delta, lambda: weight)
        if delta is None or delta.bias is not None:
            raise InvalidArgumentError(f"its method is not implemented for {module.name}")
        whole = weight + delta.scale * delta.b.float() @ delta.a.float()
        return whole if gain is None else gain[:, None] * whole

    def add_norm(self, module: Module) -> None:
        """The gain and shift apply to the norm's result before the base's weight and bias."""
        size = module.in_features
        weight = self.take_parameter(module, "weight", size)
        bias = self.take_parameter(module, "bias", size) if module.has_bias else None
        if weight is None and bias is None:
            if self._config.saves(module.name):
                self._saved.require(module, "own weight", size)
            return
        self.replaced.append("replaces norms")
        self.features |= Feature.QK_NORMS if module.kind == "head_norm" else Feature.NORMS
        weight = self._base().weight(module) if weight is None else weight
        bias = self._base().bias(module) if bias is None else bias
        gain = (weight.float() + module.weight_offset).repeat(module.out_features // size)
        self.add_affine(module, gain, 0 * gain if bias is None else bias)

    def add_delta(self, module: Module, lora: LoraWeights) -> None:
        """A fused module's slices each get all of A, and their own rows of B."""
        if len(module.widths) == 1:
            self.deltas[module.target] = lora
            return
        for target, (start, end) in _spans(module):
            bias = None if lora.bias is None else lora.bias[start:end]
            self.deltas[target] = LoraWeights(lora.a, lora.b[start:end], lora.scale, bias)

    def add_affine(self, module: Module, gain: torch.Tensor, shift: torch.Tensor) -> None:
        affine = torch.stack([gain.float(), shift.float()])
        for target, (start, end) in _spans(module):
            self.affines[target] = affine[:, start:end]

    def take_parameter(self, module: AnyModule, kind: str, *shape: int) -> torch.Tensor | None:
        """PEFT may save the base's beside its own copy, which is then the one that it runs."""
        own, base = (self._saved.take(module, f"{x} {kind}", *shape) for x in ("own", "base"))
        return base if own is None else own

    def _target(
        self, module: AnyModule, rows: int, columns: int, rank: int | None = None
    ) -> Target:
        def base() -> Matrix:
            if isinstance(module, Module):
                return self._base().matrix(module)
            return (
                self._base().read(module.parameter("weight"), *module.shapes["weight"]).flatten(1)
            )

        return Target(self._saved, module, rows, columns, base, rank)

    def _add_input_gain(self, module: Module, gain: torch.Tensor) -> None:
        if (inputs := self._model.input_modules.get(module.name)) is None:
            raise InvalidArgumentError(
                f"it scales the inputs of {module.name}, which are shared with other modules here. "
                "Serve the model with --model-impl transformers"
            )
        self.features |= Feature.INPUT_GAINS
        self.replaced.append(self._config.method.GAIN_NAME)
        self.add_affine(inputs, gain, 0 * gain)

    def _is_target(self, module: AnyModule, *, by_tensors: bool) -> bool:
        if by_tensors or module.kind == "expert":
            has_tensors = any(self._saved.peek(module, part) is not None for part in ("A", "B"))
            # Since transformers 5 an expert is no module, and PEFT's targets pass it over.
            if by_tensors or not has_tensors:
                return has_tensors
        name, defaults = self._saved.name(module), self._model.default_targets
        return self._config.targets(name, defaults) or (
            name != module.name and self._config.targets(module.name, defaults)
        )

    def _drop_base_copy(self, module: Module) -> None:
        """A whole model's state dict has each base matrix beside its LoRA."""
        if self._saved.peek(module, "own weight") is not None:
            raise InvalidArgumentError(
                f"its modules_to_save replaces {module.name} whole, which is implemented only for "
                f"norms, the embedding and the head. {MERGE}"
            )
        if (copy := self._saved.peek(module, "base weight")) is not None:
            base = self._base().weight(module)
            if equal_values(copy, base.T if module.transposed else base):
                self._saved.take(module, "base weight", *copy.shape)


def equal_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    common = torch.promote_types(a.dtype, b.dtype)
    return torch.equal(a.to(common), b.to(common))


def _spans(module: Module) -> list[tuple[int, tuple[int, int]]]:
    ends = list(accumulate(module.widths))
    return list(enumerate(zip([0, *ends], ends, strict=False), module.target))
