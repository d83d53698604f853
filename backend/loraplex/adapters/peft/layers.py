"""An adapter's changes to projections and norms, as deltas, gains and shifts by target."""

from collections.abc import Callable
from itertools import accumulate

import torch

from loraplex.adapters.peft.config import AdapterConfig
from loraplex.adapters.peft.keys import SavedTensors
from loraplex.adapters.peft.options import MERGE
from loraplex.kernels.tiling import LoraWeights
from loraplex.layers.adaptation import Feature
from loraplex.layers.modules import AnyModule, Module
from loraplex.loading.checkpoint import Checkpoint
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError

# Rows of a base matrix that are widened to fp32 at a time.
_DORA_ROWS = 1024


class LayerChanges:
    def __init__(
        self,
        saved: SavedTensors,
        config: AdapterConfig,
        model: ModelSpec,
        base: Callable[[], Checkpoint],
        storage_dtype: Callable[[torch.dtype], torch.dtype],
    ) -> None:
        self._saved, self._config, self._model = saved, config, model
        self._base, self._storage_dtype = base, storage_dtype
        self.deltas: dict[int, LoraWeights] = {}
        self.affines: dict[int, torch.Tensor] = {}
        self.features = Feature(0)
        self.adapted: list[AnyModule] = []
        self.replaced: list[str] = []  # what keeps it from being a sum of deltas

    def take_lora(
        self, module: AnyModule, in_features: int, out_features: int, tied_rank: int | None = None
    ) -> LoraWeights | None:
        """None if the module is no target.

        A head that shares the embedding's LoRA is a target if it has tensors. As in PEFT, they have
        the embedding's `tied_rank`, and the scale is still that of the head's own rank and alpha.
        """
        saved, config, name = self._saved, self._config, self._saved.name(module)
        if config.is_mlx or tied_rank:
            is_target = saved.peek(module, "A") is not None or saved.peek(module, "B") is not None
        else:
            defaults = self._model.default_targets
            is_target = config.targets(name, defaults) or (
                name != module.name and config.targets(module.name, defaults)
            )
        if not is_target:
            return None
        rank, scale = config.rank_and_scale(name)
        rank = tied_rank or rank
        a = saved.require(module, "A", rank, in_features)
        b = saved.require(module, "B", out_features, rank)
        dtype = self._storage_dtype(a.dtype if a.dtype == b.dtype else torch.float32)
        bias = None
        if config.lora_bias and module.kind != "embedding":
            bias = saved.require(module, "B's bias", out_features).to(dtype)
        self.adapted.append(module)
        if a.dtype != dtype or b.dtype != dtype:
            a, b = a.to(dtype), b.to(dtype)
        return LoraWeights(a, b, scale, bias)

    def add_projection(self, module: Module) -> None:
        self._drop_base_copy(module)
        lora = self.take_lora(module, module.in_features, module.out_features)
        gain = None
        if lora is not None:
            self.features |= Feature.PROJECTIONS
            self.add_delta(module, lora)
            if self._config.dora:
                gain = self.dora_gain(module, lora, self._base().weight(module))
        # y = W x + b before this, and must become gain * (W x + delta) + the adapter's b.
        bias = old = None
        if module.has_bias:
            bias = self._saved.take(module, "base bias", module.out_features)
            if bias is not None or gain is not None:
                old = self._base().bias(module)
        if gain is None and (bias is None or old is None or torch.equal(bias.float(), old.float())):
            return
        self.replaced.append("uses DoRA" if gain is not None else "replaces biases")
        self.features |= Feature.RESCALED
        gain = torch.ones(module.out_features) if gain is None else gain
        shift = 0 * gain if old is None else (old if bias is None else bias) - gain * old
        self.add_affine(module, gain, shift)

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

    def dora_gain(self, module: AnyModule, lora: LoraWeights, weight: torch.Tensor) -> torch.Tensor:
        """Each output's magnitude over the length of its row in W + scale * B A."""
        magnitude = self._saved.require(module, "magnitude", len(weight))
        if self._config.is_mlx and module.kind == "embedding":
            raise InvalidArgumentError("mlx-lm's DoRA on the embedding is not implemented")
        a, blocks = (
            lora.a.float(),
            zip(*(x.split(_DORA_ROWS) for x in (weight, lora.b)), strict=True),
        )
        lengths = [(w.float() + lora.scale * (b.float() @ a)).norm(dim=1) for w, b in blocks]
        return magnitude.float() / torch.cat(lengths)

    def take_parameter(self, module: AnyModule, kind: str, *shape: int) -> torch.Tensor | None:
        """PEFT may save the base's beside its own copy, which is then the one that it runs."""
        own, base = (self._saved.take(module, f"{x} {kind}", *shape) for x in ("own", "base"))
        return base if own is None else own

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
