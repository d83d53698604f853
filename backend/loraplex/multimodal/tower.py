"""A vision tower and its connector. They are transformers' own, with adapters hooked on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from loraplex.kernels.tiling import LoraWeights
from loraplex.models.protocol import BaseWeights
from loraplex.models.vision import PREFIX, Vision, build_vision_model
from loraplex.multimodal.cache import Encoded
from loraplex.multimodal.cpu_modules import CpuModules
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.text.processor import Pixels

# Model types in which no crop of a picture affects another's rows.
_SEPARATE_CROPS = ("idefics3", "smolvlm")
_Inputs = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class TowerEdit:
    """An adapter's changes, in host memory. All are keyed by full names."""

    deltas: Mapping[str, LoraWeights]  # by linear module
    gains: Mapping[str, torch.Tensor]  # DoRA's, by linear module
    parameters: Mapping[str, torch.Tensor]  # in place of the base's

    @property
    def num_bytes(self) -> int:
        matrices = [matrix for lora in self.deltas.values() for matrix in (lora.a, lora.b)]
        return sum(x.nbytes for x in (*matrices, *self.gains.values(), *self.parameters.values()))


Terms = Sequence[tuple[TowerEdit, float]]


class Tower:
    """For one thread at a time. An adapter is hooked on only for the length of a call."""

    def __init__(
        self,
        vision: Vision,
        weights: BaseWeights,
        device: torch.device,
        dtype: torch.dtype,
        rounding: torch.dtype | None,
        on_cpu: CpuModules | None = None,
    ) -> None:
        self._vision, self._device, self._dtype = vision, device, dtype
        if device.type == "cuda" and dtype == torch.float32:
            torch.backends.cudnn.allow_tf32 = False  # which is on by default for convolutions
        self._model = build_vision_model(vision)
        for name, own in self._model.state_dict(keep_vars=True).items():
            stored = weights.read(PREFIX + name, *own.shape)
            path, _, part = name.rpartition(".")
            if on_cpu and part == "weight" and type(self._model.get_submodule(path)) is nn.Linear:
                on_cpu.rewire_linear(self._model.get_submodule(path), stored)
            else:
                own.data = stored.to(rounding or stored.dtype).to(device, dtype, copy=True)
        self._model.to(device)
        if on_cpu:
            on_cpu.rewire_others(self._model)

    @torch.no_grad()
    def encode(self, pixels: Pixels, terms: Terms, between_layers: Callable[[], None]) -> Encoded:
        """`between_layers` may raise, to stop it."""
        with self._adapted(terms, between_layers):
            rows = torch.cat([self._embed(part) for part in self._divide(pixels.tensors)])
        if len(rows) != sum(pixels.takes_row):
            raise InvalidArgumentError(
                f"the processor gave an image {sum(pixels.takes_row)} placeholders, and the "
                f"vision tower {len(rows)} rows. Check the model's or adapter's processor config"
            )
        return Encoded(pixels.token_ids, rows.cpu(), self._place(pixels))

    def _divide(self, tensors: _Inputs) -> list[_Inputs]:
        """On the CPU, a crop at a time. The activations of all crops together are so large that
        malloc maps each one afresh, and the page faults take a seventh of the time."""
        if self._device.type != "cpu" or self._model.config.model_type not in _SEPARATE_CROPS:
            return [tensors]
        (crops,) = tensors["pixel_values"]
        if not all(crop.any() for crop in crops):  # the model drops those, and fails on no crops
            return [tensors]
        return [{name: x[:, i : i + 1] for name, x in tensors.items()} for i in range(len(crops))]

    def _embed(self, tensors: _Inputs) -> torch.Tensor:
        inputs = {name: self._here(tensor) for name, tensor in tensors.items()}
        output = self._model.get_image_features(**inputs, return_dict=True)
        levels = (output.pooler_output, *(output.get("deepstack_features") or ()))
        return torch.cat(
            [torch.cat([x.reshape(-1, x.shape[-1]) for x in own]) for own in levels], 1
        )

    def _place(self, pixels: Pixels) -> torch.Tensor | None:
        if not self._vision.has_coordinates:
            return None
        positions, _ = self._model.get_rope_index(
            input_ids=torch.tensor([pixels.token_ids]),
            mm_token_type_ids=torch.tensor([pixels.takes_row]).long(),
            image_grid_thw=pixels.tensors["image_grid_thw"],
        )
        return positions[:, 0].T

    @contextmanager
    def _adapted(self, terms: Terms, between_layers: Callable[[], None]) -> Iterator[None]:
        def after(name: str, linear: nn.Linear, inputs: Any, y: torch.Tensor) -> torch.Tensor:
            between_layers()
            for edit, weight in terms:
                if name in edit.deltas:
                    self._add_delta(y, inputs[0], edit.deltas[name], weight)
                if name in edit.gains:
                    bias = 0 if linear.bias is None else linear.bias
                    y = (y - bias) * self._here(edit.gains[name]) + bias
            return y

        with ExitStack() as undo:
            for name, module in self._model.named_modules(prefix=PREFIX[:-1]):
                if isinstance(module, nn.Linear):
                    undo.callback(module.register_forward_hook(partial(after, name)).remove)
            for name, value in (item for edit, _ in terms for item in edit.parameters.items()):
                parameter = self._model.get_parameter(name.removeprefix(PREFIX))
                undo.callback(setattr, parameter, "data", parameter.data)
                parameter.data = self._here(value)
            yield

    def _add_delta(
        self, y: torch.Tensor, x: torch.Tensor, lora: LoraWeights, weight: float
    ) -> None:
        a, b, scale = self._here(lora.a), self._here(lora.b), lora.scale * weight
        y.view(-1, len(b)).addmm_((x @ a.T).view(-1, len(a)), b.T, alpha=scale)
        if lora.bias is not None:
            y.add_(self._here(lora.bias), alpha=scale)

    def _here(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)
