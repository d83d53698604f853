"""Loads one rank's part of the base model's weights, laid out for one back end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear, Norm
from loraplex.layers.embedding import Embedding
from loraplex.layers.lm_head import LmHead, norming_gain
from loraplex.layers.modules import Module
from loraplex.layers.sharding import Group, Shard
from loraplex.loading.checkpoint import Checkpoint
from loraplex.loading.formats.dense import Dense
from loraplex.loading.formats.interface import AnyFormat
from loraplex.models.protocol import BaseWeights
from loraplex.models.spec import Built, ModelSpec


class CheckpointLoader:
    """A `WeightLoader`. Projections and the LM head take `weight_format`. Tables are always dense,
    and are cast to `rounding` if that is given."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        shard: Shard,
        group: Group,
        weight_format: AnyFormat,
        rounding: torch.dtype | None,
    ) -> None:
        self.kernels, self.shard, self.group = kernels, shard, group
        self.num_bytes = 0  # of the matrices that it has loaded
        self.spec, self.folder = checkpoint.spec, checkpoint.folder
        self.is_lossy = weight_format != Dense(None)
        self._source: BaseWeights = checkpoint
        self._format, self._table_format = weight_format, Dense(rounding)
        self._columns = shard.span(self.spec.hidden_size)

    def load_model(self) -> Built:
        """Raises if a model that reads the checkpoint leaves any of its tensors unused."""
        built = self.spec.builder.build(self)
        if isinstance(self._source, Checkpoint):
            self._source.require_all_read()
        return built

    def reading(self, spec: ModelSpec, source: BaseWeights) -> Self:
        self.spec, self._source = spec, source
        return self

    def round(self, module: Module, weight: torch.Tensor) -> torch.Tensor:
        own: AnyFormat = self._table_format if module.kind == "embedding" else self._format
        return own.dequantize(own.from_dense(weight, weight.device))

    def linear(self, modules: Sequence[Module]) -> Linear:
        slices = []
        for module in modules:
            matrix = self._format.read(self._source, module, self.kernels.device)
            slices += [self._format.cut(matrix, *cut) for cut in self.shard.cuts(module)]
        linear = self._format.pack(slices, self.kernels)
        self.num_bytes += linear.weight.nbytes
        bias = self._bias(modules, self.kernels.dtype)
        return replace(linear, bias=bias, first_target=modules[0].target)

    def norm(self, modules: Sequence[Module], eps: float) -> Norm:
        stored = torch.stack([self._source.weight(module) for module in modules]).squeeze(0)
        weight = stored.to(self.kernels.device).float() + modules[0].weight_offset
        return Norm(weight, self._bias(modules, torch.float32), eps, modules[0].target)

    def table(self, name: str, num_rows: int) -> torch.Tensor:
        return self._pack_table(self._source.read(name, num_rows, self.spec.hidden_size))

    def embedding_and_head(self) -> tuple[Embedding, LmHead]:
        spec, source, gain = self.spec, self._source, None
        head = self.linear([spec.head])
        if self._format == self._table_format and source.is_tied:
            table = head.weight
        else:
            table = self._pack_table(source.weight(spec.embedding))
        if spec.normed_head:
            gain = norming_gain(source.weight(spec.head)).to(self.kernels.device)
        return (
            Embedding(spec.embedding, table, self.kernels, self.shard, self.group),
            LmHead(head, self.kernels, self._columns, self.group, gain, spec.logit_cap),
        )

    def _pack_table(self, whole: torch.Tensor) -> torch.Tensor:
        packed = self._table_format.pack([whole[:, self._columns]], self.kernels).weight
        self.num_bytes += packed.nbytes
        return packed

    def _bias(self, modules: Sequence[Module], dtype: torch.dtype) -> torch.Tensor | None:
        found = ((module, self._source.bias(module)) for module in modules)
        cut = [x for m, bias in found if bias is not None for x in self.shard.cut_bias(m, bias)]
        return torch.cat(cut).to(self.kernels.device, dtype) if cut else None
