"""What the runner needs of a model, and what a model gets to load its weights with."""

from collections.abc import Hashable, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import torch

from loraplex.kernels.batching import Batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear, Norm, Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature
from loraplex.layers.coded import Matrix
from loraplex.layers.context import ForwardContext
from loraplex.layers.embedding import Embedding
from loraplex.layers.lm_head import LmHead
from loraplex.layers.modules import Module
from loraplex.layers.sharding import Group, Shard

if TYPE_CHECKING:
    from loraplex.models.spec import Built, ModelSpec


class Model(Protocol):
    """One rank's part of a model. All the ranks of a group make the same calls together."""

    embedding: Embedding
    lm_head: LmHead

    def forward(self, x: torch.Tensor, batch: Batch[DeviceAdapter], pool: Pool) -> torch.Tensor:
        """Takes the embeddings, which it may overwrite. Returns the normed [tokens, hidden].

        Writes the step's keys and values into the pool.
        """

    def can_capture(self, features: Feature) -> bool:
        """Whether a CUDA graph can hold a decode step with those features. For that, `forward`
        must not wait for the device, and may use no tensor of a request but the batch's own."""


@runtime_checkable
class Replayable(Protocol):
    """A model whose forward pass the CPU back end can record once and then replay in one call.

    A recording holds kernel calls and nothing else. So `run_layers` may use a tensor only by
    passing it to `context`. Any other use, even `len(x)`, raises while it is being recorded.
    """

    def can_replay(self, batch: Batch[DeviceAdapter]) -> bool:
        """Whether `run_layers` keeps to that rule in that step."""

    def token_inputs(self, batch: Batch[DeviceAdapter]) -> Mapping[Hashable, torch.Tensor]:
        """Tables of [tokens, width] in fp32 that the layers read, such as RoPE's angles.

        They are computed afresh for each step, with any torch operations.
        """

    def run_layers(self, context: ForwardContext, x: torch.Tensor) -> torch.Tensor:
        """The rest of `Model.forward`."""


class BaseWeights(Protocol):
    """The whole base model's tensors, on the host. Safe to read from any thread."""

    @property
    def is_tied(self) -> bool:
        """Whether the embedding and the LM head are one matrix."""

    def matrix(self, module: Module) -> Matrix:
        """[out, in] for a projection, and [vocabulary, hidden] for the embedding and the head."""

    def weight(self, module: Module) -> torch.Tensor:
        """A norm's weight, or the module's matrix, widened if it is quantised."""

    def bias(self, module: Module) -> torch.Tensor | None: ...

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """A parameter by its full name. With no shape given, it may have any."""

    def __contains__(self, name: str) -> bool: ...


class StoredTensors(Protocol):
    """A checkpoint's tensors by their own names. A quantised matrix has its plain form's name."""

    @property
    def names(self) -> Set[str]: ...

    @property
    def coded(self) -> Mapping[str, object]:
        """Has the names of those that are quantised."""

    def read(self, name: str, *shape: int) -> torch.Tensor: ...

    def matrix(self, name: str, rows: int, columns: int, *, transposed: bool = False) -> Matrix: ...

    def expert(
        self, name: str, index: int, count: int, rows: int, columns: int, *, transposed: bool
    ) -> Matrix:
        """One matrix of a stack."""


class WeightLoader(Protocol):
    """Reads this rank's part of each module from the checkpoint, laid out for its kernels."""

    kernels: Kernels
    shard: Shard
    group: Group
    spec: "ModelSpec"
    folder: Path  # of the checkpoint
    stored: StoredTensors
    original: BaseWeights  # that it reads
    base: BaseWeights  # those, with any rounding that adapters were trained on

    def read_from(self, spec: "ModelSpec", source: BaseWeights) -> None:
        """For a model whose modules do not have the names of the checkpoint's tensors."""

    def served(self, module: Module) -> torch.Tensor:
        """The values that the module's whole matrix will have, on the device."""

    def linear(self, modules: Sequence[Module]) -> Linear:
        """Joins modules that have the same input, such as q, k and v, into one matrix."""

    def norm(self, modules: Sequence[Module], eps: float) -> Norm:
        """With several modules, the result's weight has a row for each."""

    def table(self, name: str, num_rows: int) -> torch.Tensor:
        """A [num_rows, hidden] parameter that no adapter changes, packed for `Kernels.embed`."""

    def embedding_and_head(self) -> tuple[Embedding, LmHead]:
        """They share one matrix if they are tied."""


class ModelBuilder(Protocol):
    def build(self, loader: WeightLoader) -> "Built":
        """Loads every module that the model's spec declares."""
