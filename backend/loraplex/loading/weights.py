"""Loads one rank's part of the base model's weights, laid out for one back end."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear, Norm
from loraplex.kernels.probe import TOLERANCE, relative_error
from loraplex.layers.coded import Coded, CodedTable, Matrix
from loraplex.layers.embedding import Embedding
from loraplex.layers.lm_head import LmHead, norming_gain
from loraplex.layers.modules import Module
from loraplex.layers.sharding import Group, Shard
from loraplex.loading.checkpoint import Checkpoint
from loraplex.loading.formats import choose_format
from loraplex.loading.formats.coded import can_join, pack_coded
from loraplex.loading.formats.dense import Dense
from loraplex.loading.formats.interface import AnyFormat
from loraplex.loading.nf4 import as_served
from loraplex.models.protocol import BaseWeights, StoredTensors
from loraplex.models.spec import Built, ModelSpec
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError

# Of x, when a quantised layout is checked. Between them they reach each of a kernel's variants.
_PROBE_ROWS = (1, 19, 70)


class CheckpointLoader:
    """A `WeightLoader`. A quantised checkpoint's matrices stay as they are. Other projections and
    the LM head follow `quantize`, and whatever is left plain is cast to `rounding`, if given."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        shard: Shard,
        group: Group,
        quantize: str | None,
        rounding: torch.dtype | None,
    ) -> None:
        if quantize and (scheme := checkpoint.stored.scheme):
            raise InvalidArgumentError(
                f"quantize is {quantize}, but the model is quantised already, by {scheme.method}. "
                "Leave --quantize out"
            )
        self.kernels, self.shard, self.group = kernels, shard, group
        self.num_bytes = 0  # of the matrices that it has loaded
        self.folder, self._checkpoint, self._quantize = checkpoint.folder, checkpoint, quantize
        self.stored: StoredTensors = checkpoint.stored
        self._format, self._table_format = choose_format(quantize, rounding), Dense(rounding)
        self._columns = shard.span(checkpoint.spec.hidden_size)
        self._probed: set[object] = set()
        self.read_from(checkpoint.spec, checkpoint)

    def load_model(self) -> Built:
        """Raises if a model that reads the checkpoint leaves any of its tensors unused."""
        built = self.spec.builder.build(self)
        self._checkpoint.stored.files.stop_caching()
        if self.original is self._checkpoint:
            self._checkpoint.require_all_read()
        return built

    def read_from(self, spec: ModelSpec, source: BaseWeights) -> None:
        self.spec, self.original = spec, source
        self.base = as_served(source, spec, self._quantize, self.kernels.device)

    def served(self, module: Module) -> torch.Tensor:
        matrix, device = self.base.matrix(module), self.kernels.device
        if isinstance(matrix, Coded):
            return matrix.to(device).dense().to(self.kernels.dtype)
        own: AnyFormat = self._table_format if module.kind == "embedding" else self._format
        return own.dequantize(own.from_dense(matrix.to(device), device)).to(self.kernels.dtype)

    def linear(self, modules: Sequence[Module]) -> Linear:
        # Modules that are stored in different ways, as some are left unrounded, go into parts.
        alike: list[list[tuple[Module, Matrix]]] = []
        for module in modules:
            matrix = self.base.matrix(module)
            if not alike or not _are_alike(alike[-1][0][1], matrix):
                alike.append([])
            alike[-1].append((module, matrix))
        first, *others = parts = tuple(map(self._pack, alike))
        self.num_bytes += sum(part.num_bytes for part in parts)
        if not others:
            inputs = self.spec.input_modules.get(modules[0].name) if len(modules) == 1 else None
            return replace(first, input_target=None if inputs is None else inputs.target)
        widths = tuple(width for part in parts for width in part.widths)
        whole = Linear(torch.empty(0), None, first.in_features, widths, first.first_target)
        return replace(whole, parts=parts)

    def norm(self, modules: Sequence[Module], eps: float) -> Norm:
        stored = torch.stack([self.base.weight(module) for module in modules]).squeeze(0)
        weight = stored.to(self.kernels.device).float() + modules[0].weight_offset
        return Norm(weight, self._bias(modules, torch.float32), eps, modules[0].target)

    def table(self, name: str, num_rows: int) -> torch.Tensor:
        return self._pack_table(self.base.read(name, num_rows, self.spec.hidden_size))

    def embedding_and_head(self) -> tuple[Embedding, LmHead]:
        spec, base, gain = self.spec, self.base, None
        head, matrix = self.linear([spec.head]), base.matrix(spec.embedding)
        table: torch.Tensor | CodedTable
        if isinstance(matrix, Coded):
            table = CodedTable(matrix[:, self._columns], self.kernels.device)
            self.num_bytes += table.nbytes
        elif self._format == self._table_format and not head.coding and base.is_tied:
            table = head.weight
        else:
            table = self._pack_table(matrix)
        if spec.normed_head:
            gain = norming_gain(base.weight(spec.head)).to(self.kernels.device)
        return (
            Embedding(spec.embedding, table, self.kernels, self.shard, self.group),
            LmHead(head, self.kernels, self._columns, self.group, gain, spec.logit_cap),
        )

    def _pack(self, alike: Sequence[tuple[Module, Matrix]]) -> Linear:
        coded, plain, modules = [], [], [module for module, _ in alike]
        for module, matrix in alike:
            if isinstance(matrix, Coded):
                coded += [matrix[cut] for cut in self.shard.cuts(module)]
            else:
                whole = self._format.from_dense(matrix, self.kernels.device)
                plain += [self._format.cut(whole, *cut) for cut in self.shard.cuts(module)]
        if coded:
            self._probe(linear := pack_coded(coded, self.kernels), coded, modules[0])
        else:
            linear = self._format.pack(plain, self.kernels)
        bias = self._bias(modules, self.kernels.dtype)
        return replace(linear, bias=bias, first_target=modules[0].target)

    def _probe(self, linear: Linear, slices: Sequence[Coded], module: Module) -> None:
        """Compares the kernels with torch, on the first matrix of each layout."""
        own, kernels = linear.coding, self.kernels
        assert own is not None
        absent = (x is None for x in (own.offsets, own.values, own.order))
        layout = (own.code, own.group_size, own.scales.dtype, own.rounding, *absent)
        if layout in self._probed or kernels.device.type == "meta":
            return
        self._probed.add(layout)
        weight = torch.cat([matrix.dense().cpu() for matrix in slices])
        for rows in _PROBE_ROWS:
            x = torch.randn(rows, linear.in_features, generator=torch.Generator().manual_seed(0))
            x = x.to(kernels.dtype)
            error = relative_error(
                kernels.matmul(x.to(kernels.device), linear), x.float() @ weight.T
            )
            if error > TOLERANCE[kernels.dtype]:
                raise LoraplexError(
                    f"the {kernels.name} kernels are out by {error:.2g} on the quantised "
                    f"{module.name}, so the model is not served"
                )

    def _pack_table(self, whole: torch.Tensor) -> torch.Tensor:
        packed = self._table_format.pack([whole[:, self._columns]], self.kernels).weight
        self.num_bytes += packed.nbytes
        return packed

    def _bias(self, modules: Sequence[Module], dtype: torch.dtype) -> torch.Tensor | None:
        found = ((module, self.base.bias(module)) for module in modules)
        cut = [x for m, bias in found if bias is not None for x in self.shard.cut_bias(m, bias)]
        return torch.cat(cut).to(self.kernels.device, dtype) if cut else None


def _are_alike(a: Matrix, b: Matrix) -> bool:
    if isinstance(a, Coded) and isinstance(b, Coded):
        return can_join(a, b)
    return not isinstance(a, Coded) and not isinstance(b, Coded)
