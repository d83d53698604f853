"""What a PEFT method must do. The kernels compute y = gain * (W x + delta x) + bias."""

import re
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import torch

from loraplex.adapters.peft.keys import ADAPTER_NAME, KeyEndings, SavedTensors
from loraplex.adapters.peft.options import Options
from loraplex.kernels.tiling import LoraWeights
from loraplex.layers.coded import Matrix, dense
from loraplex.layers.modules import AnyModule
from loraplex.runtime.errors import InvalidArgumentError


class Target(NamedTuple):
    """A module that the adapter changes, whose matrix is [rows, columns]."""

    saved: SavedTensors
    module: AnyModule
    rows: int
    columns: int
    base: Callable[[], Matrix]  # reads that matrix
    tied_rank: int | None = None  # the embedding's, for an LM head that shares its delta

    @property
    def name(self) -> str:
        return self.saved.name(self.module)

    def weight(self) -> torch.Tensor:
        return dense(self.base()).float()

    def take(self, part: str, *shape: int | None) -> torch.Tensor:
        """In fp32. A length of None may be any."""
        found = self.saved.peek(self.module, part)
        sizes = found.shape if found is not None and found.ndim == len(shape) else [0] * len(shape)
        lengths = (own if given is None else given for given, own in zip(shape, sizes, strict=True))
        return self.saved.require(self.module, part, *lengths).float()


def endings(*parts: str) -> KeyEndings:
    """For parameters that are saved as MODULE.PART, which are also the parts' names."""
    patterns = (re.escape(part).replace(r"\.", rf"{ADAPTER_NAME}\.", 1) for part in parts)
    return tuple((own + ADAPTER_NAME, part) for own, part in zip(patterns, parts, strict=True))


class Method:
    """An object holds one adapter's options for its method. The options that all methods share,
    such as target_modules and modules_to_save, are in `AdapterConfig`."""

    # How the keys of its tensors end, with the name by which `SavedTensors` hands each one out.
    KEY_ENDINGS: ClassVar[KeyEndings] = ()
    # Keys of tensors that belong to no one module. `SavedTensors.shared` hands them out.
    SHARED_KEYS: ClassVar[str] = "(?!)"
    # Options that matter only in training, or that its tensors' shapes repeat.
    IGNORED: ClassVar[tuple[str, ...]] = ()
    HAS_TARGETS: ClassVar[bool] = True  # whether it changes the modules of target_modules
    ADAPTS_TABLES: ClassVar[bool] = False  # whether those may be the embedding and the LM head
    GAIN_COVERS_BIAS: ClassVar[bool] = False
    # Completes "it cannot be mixed, because it ...", for an adapter that has gains.
    GAIN_NAME: ClassVar[str] = "rescales outputs"

    @classmethod
    def from_options(cls, options: Options) -> Self:
        """Takes the options that it obeys. Those that nobody takes are dropped or refused."""
        return cls()

    @property
    def ranks(self) -> list[int]:
        """For listings, lowest first."""
        return [0]

    def take_delta(self, target: Target) -> LoraWeights | None:
        """Returns the module's low-rank delta."""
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

    def take_input_gain(self, target: Target) -> torch.Tensor | None:
        """Returns a factor for each input of the module."""
        return None

    def take_shift(self, target: Target) -> torch.Tensor | None:
        """Returns what is added to each output of the module."""
        return None

    def tied_delta(self, embedding: LoraWeights, head_name: str) -> LoraWeights:
        """Returns the delta of an LM head that shares the embedding's and has no tensors."""
        return LoraWeights(embedding.b.T, embedding.a.T, embedding.scale)
