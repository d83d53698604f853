"""An adapter's changes to the embedding and the head, and so perhaps to the vocabulary."""

from collections.abc import Callable
from dataclasses import replace

import torch

from loraplex.adapters.peft.config import AdapterConfig
from loraplex.adapters.peft.keys import SavedTensors
from loraplex.adapters.peft.layers import LayerChanges, equal_values
from loraplex.layers.adaptation import EmbeddingDelta, Feature, TableEdit
from loraplex.layers.lm_head import norming_gain
from loraplex.layers.modules import Module
from loraplex.models.protocol import BaseWeights
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError

Rows = tuple[torch.Tensor, torch.Tensor]  # sorted token ids, and their rows


class VocabularyChanges:
    """Works out `size`, `embedding` and `head`. The head's LoRA joins the layers' changes.

    The edits are for the whole model and not packed, and may be views of the adapter's file.
    """

    def __init__(
        self,
        saved: SavedTensors,
        config: AdapterConfig,
        model: ModelSpec,
        base: Callable[[], BaseWeights],
        layers: LayerChanges,
        generates: bool = True,
    ) -> None:
        """Unless the adapter `generates`, the LM head is no part of its model."""
        self._saved, self._config, self._model = saved, config, model
        self._base, self._layers = base, layers
        self.warnings: tuple[str, ...] = ()
        self._generates = generates
        tables, rows = self._take_tables(), self._take_rows()
        for found in () if generates else (tables, rows):
            found.pop(model.head, None)
        sizes = [len(table) for table in tables.values()] or [model.vocab_size]
        trained = [int(ids[-1]) + 1 for ids, _ in rows.values()]
        self.size = max(sizes + trained) if max(sizes + trained) > model.vocab_size else min(sizes)
        self._tables: dict[Module, torch.Tensor | None] = {model.embedding: None, model.head: None}
        for module in [*self._tables][: 1 + generates]:
            self._tables[module] = self._resized(module, tables.get(module), rows.get(module))

        edits = []
        for module, table in self._tables.items():
            edit = None if table is None else TableEdit(table)
            if table is not None and module is model.head and model.normed_head:
                edit = TableEdit(table, gain=norming_gain(table))
            if module in rows:
                self._refuse_if_normed(module)
                ids, values = rows[module]
                edit = replace(edit or TableEdit(), token_ids=ids, rows=values)
            if edit is not None:
                layers.replaced.append(f"replaces rows of {module.name}")
            edits.append(edit)
        self.embedding, self.head = edits
        self._head_bias = self._take_head_bias() if model.head_has_bias and generates else None
        self._add_loras()
        if self.embedding and model.kind == "encoder-decoder":
            raise InvalidArgumentError(
                "it changes the embedding, which is not implemented for an encoder-decoder model"
            )

    def _take_tables(self) -> dict[Module, torch.Tensor]:
        """The matrices that PEFT would run with, where the file has them."""
        embedding, head = self._model.embedding, self._model.head
        own: dict[Module, torch.Tensor] = {}
        shared: dict[Module, torch.Tensor] = {}
        for module in (embedding, head):
            for found, part in ((own, "own weight"), (shared, "base weight")):
                if (tensor := self._saved.peek(module, part)) is not None:
                    shape = (*tensor.shape[:1], self._model.hidden_size)
                    found[module] = self._saved.require(module, part, *shape)
        tied = self._model.tied_head
        for found, share in ((shared, tied), (own, tied and self._config.ties_saved)):
            if share and found:
                # They are one parameter in PEFT, and the head is loaded last.
                found[embedding] = found[head] = found[head if head in found else embedding]
        for module in (embedding, head):
            is_used = self._generates or module is embedding
            if is_used and module not in own and self._config.saves(module.name):
                self._saved.require(module, "own weight")
        return shared | own

    def _take_head_bias(self) -> torch.Tensor:
        """Returns the bias that PEFT would run with. An own bias also gets an own matrix."""
        head, base = self._model.head, self._base().bias(self._model.head)
        own = self._layers.take_parameter(head, "bias", self.size)
        bias = base if own is None else own
        if base is None or bias is None or len(bias) != self.size:
            raise InvalidArgumentError(
                f"its vocabulary has {self.size} tokens, but it has no bias for {head.name}. "
                "Train with the head in modules_to_save"
            )
        if self.head and self.head.rows is not None:
            raise InvalidArgumentError(
                f"it trains single rows of {head.name}, which has a bias: not implemented. "
                "Train with the head in modules_to_save"
            )
        if self.head or not equal_values(bias, base):
            self.head = TableEdit(self._weight(head), bias=bias)
            self._layers.replaced.append(f"replaces rows of {head.name}")
        return bias

    def _take_rows(self) -> dict[Module, Rows]:
        embedding, head = self._model.embedding, self._model.head
        rows = {}
        listed = {
            head if name == head.name else embedding: ids
            for name, ids in self._config.trainable_tokens.items()
        }
        for module in (embedding, head):
            ids = listed.get(module)
            if module is head and self._model.tied_head and ids == listed.get(embedding):
                continue  # tied to the embedding's, below
            if ids:
                values = self._saved.require(
                    module, "token rows", len(ids), self._model.hidden_size
                )
                ordered, order = torch.tensor(ids).sort()
                rows[module] = (ordered, values[order])
        if self._model.tied_head and embedding in rows and head not in rows:
            rows[head] = rows[embedding]
            self._saved.take(head, "token rows", *rows[head][1].shape)  # some versions save a copy
        return rows

    def _resized(
        self, module: Module, table: torch.Tensor | None, rows: Rows | None
    ) -> torch.Tensor | None:
        """A matrix of `size` rows, or None if the base's will do."""
        if self.size == self._model.vocab_size and (table is None or len(table) == self.size):
            if table is None:
                return None
            return None if equal_values(table, self._base().weight(module)) else table
        table = self._base().weight(module)[: self.size] if table is None else table
        missing = self.size - len(table)
        covered = 0 if rows is None else int((rows[0] >= len(table)).sum())
        if missing < 0 or covered < missing:
            raise InvalidArgumentError(
                f"its vocabulary has {self.size} tokens, but it has {len(table)} rows for "
                f"{module.name}. Train with the embedding and the head in modules_to_save"
            )
        return torch.cat([table, table.new_zeros(missing, table.shape[1])]) if missing else table

    def _refuse_if_normed(self, module: Module) -> None:
        if module.kind == "lm_head" and self._model.normed_head:
            raise InvalidArgumentError(
                "it adapts lm_head, which in this model is a NormHead that PEFT cannot adapt. "
                "Train it with lm_head in modules_to_save instead"
            )

    def _weight(self, module: Module) -> torch.Tensor:
        table = self._tables[module]
        return self._base().weight(module) if table is None else table

    def _add_loras(self) -> None:
        config, layers, hidden = self._config, self._layers, self._model.hidden_size
        embedding, head = self._model.embedding, self._model.head._replace(widths=(self.size,))
        lookup = layers.take_delta(embedding, self.size, hidden)
        if lookup is not None:
            if config.invocation:
                raise InvalidArgumentError(
                    "it is an activated LoRA on the embedding, which PEFT refuses too. "
                    "Train it without that target"
                )
            gain = layers.take_gain(embedding, lookup, lambda: self._weight(embedding).T)
            delta = EmbeddingDelta(lookup.a.T, lookup.b.T, lookup.scale, gain)
            self.embedding = replace(self.embedding or TableEdit(), deltas=(delta,))

        if not self._generates:
            return
        shared = lookup if self._model.tied_head and (config.ties_lora or config.is_mlx) else None
        lora = layers.take_delta(head, hidden, self.size, len(shared.a) if shared else None)
        if lora is None and shared is not None:
            lora = config.method.tied_delta(shared, head.name)
        elif lora and shared and not equal_values(lora.a, shared.b.T):
            # On a half-precision base, PEFT's cast of the adapter to fp32 breaks the tie.
            self.warnings = (
                "its embedding's and head's LoRAs differ in spite of ensure_weight_tying. Each is "
                "served as it was trained, whereas PEFT on an fp32 base gives both the head's",
            )
        if lora is not None:
            self._refuse_if_normed(head)
            layers.features |= Feature.HEAD
            layers.add_delta(head, lora)
            gain = layers.take_gain(head, lora, lambda: self._weight(self._model.head))
            if gain is not None:
                bias = 0 * gain if self._head_bias is None else self._head_bias
                layers.add_affine(head, gain, bias - gain * bias)
