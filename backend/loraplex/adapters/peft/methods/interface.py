"""What a PEFT method must do. The kernels compute y = gain * (W x + delta x) + bias."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self

import torch

from loraplex.adapters.peft.keys import KeyEndings, SavedTensors
from loraplex.adapters.peft.options import Options
from loraplex.kernels.tiling import LoraWeights
from loraplex.layers.modules import AnyModule
from loraplex.runtime.errors import InvalidArgumentError


class Method(ABC):
    """An object holds one adapter's options for its method. The options that all methods share,
    such as target_modules and modules_to_save, are in `AdapterConfig`."""

    # How the keys of its tensors end, with the name by which `SavedTensors` hands each one out.
    KEY_ENDINGS: ClassVar[KeyEndings]
    # Completes "it cannot be mixed, because it ...", for an adapter that has gains.
    GAIN_NAME: ClassVar[str] = "rescales outputs"

    @classmethod
    @abstractmethod
    def from_options(cls, options: Options) -> Self:
        """Takes the options that it obeys. Those that nobody takes are dropped or refused."""

    @property
    def ranks(self) -> list[int]:
        """For listings, lowest first."""
        return [0]

    def take_delta(
        self, saved: SavedTensors, module: AnyModule, shape: tuple[int, int], rank: int | None
    ) -> LoraWeights | None:
        """Returns a target module's low-rank delta, for a matrix of that [out, in] shape.

        `rank` is given only for an LM head that shares the embedding's delta.
        """
        return None

    def take_stacked_deltas(
        self, saved: SavedTensors, holder: AnyModule, parameter: str, shape: tuple[int, ...]
    ) -> list[LoraWeights]:
        """Returns a delta for each matrix of a parameter of that [count, out, in] shape."""
        raise InvalidArgumentError(f"its method is not implemented for the parameter {parameter}")

    def take_gain(
        self,
        saved: SavedTensors,
        module: AnyModule,
        delta: LoraWeights | None,
        base: Callable[[], torch.Tensor],
    ) -> torch.Tensor | None:
        """Returns an fp32 factor for each output of a target module. `base` reads its matrix."""
        return None

    def tied_delta(self, embedding: LoraWeights, head_name: str) -> LoraWeights:
        """Returns the delta of an LM head that shares the embedding's and has no tensors."""
        return LoraWeights(embedding.b.T, embedding.a.T, embedding.scale)
