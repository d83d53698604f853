"""A vision tower and its connector. They are transformers' own, with adapters hooked on."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from loraplex.kernels.tiling import LoraWeights
from loraplex.loading.checkpoint import Checkpoint
from loraplex.models.vision import PREFIX, build_vision_model
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.text.processor import Pixels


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
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        rounding: torch.dtype | None,
    ) -> None:
        vision = checkpoint.spec.vision
        assert vision is not None
        self._device, self._dtype = device, dtype
        if device.type == "cuda" and dtype == torch.float32:
            torch.backends.cudnn.allow_tf32 = False  # which is on by default for convolutions
        config = transformers.AutoConfig.for_model(**copy.deepcopy(vision.config))
        self._model = build_vision_model(config, vision.text_module)
        for name, parameter in self._model.named_parameters():
            stored = checkpoint.read(PREFIX + name, *parameter.shape)
            parameter.data = stored.to(rounding or stored.dtype).to(device, dtype, copy=True)
        self._model.to(device)

    @torch.no_grad()
    def encode(
        self, pixels: Pixels, terms: Terms, between_layers: Callable[[], None]
    ) -> torch.Tensor:
        """[placeholders, hidden] in host memory. `between_layers` may raise, to stop it."""
        inputs = {name: self._here(tensor) for name, tensor in pixels.tensors.items()}
        with self._adapted(terms, between_layers):
            features = self._model.get_image_features(**inputs, return_dict=True).pooler_output
        rows = torch.cat([feature.flatten(0, -2) for feature in features]).cpu()
        if len(rows) != pixels.num_placeholders:
            raise InvalidArgumentError(
                f"the processor gave an image {pixels.num_placeholders} placeholders, and the "
                f"vision tower {len(rows)} rows. Check the model's or adapter's processor config"
            )
        return rows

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
