"""The one decoder that every family runs on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

import torch

from loraplex.kernels.batching import Batch, build_lora_batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear, Norm, Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature, TableEdit
from loraplex.layers.sharding import Group, Shard
from loraplex.loading.weights import Weights
from loraplex.models.config import Rope


def features_of(batch: Batch[DeviceAdapter]) -> Feature:
    return Feature(reduce(or_, {adapter.features for adapter in batch.groups}, 0))


class Decoder:
    """One rank's part of the model. All the ranks of its group make the same calls together."""

    def __init__(self, shard: Shard, weights: Weights, kernels: Kernels, group: Group) -> None:
        self.config = config = shard.config
        self.weights = weights
        self.kernels = kernels
        self.group = group
        self._shard = shard
        slopes = torch.tensor(config.alibi, device=kernels.device) if config.alibi else None
        self._forms = [
            form._replace(attention=form.attention._replace(slopes=slopes))
            for form in config.layers
        ]
        self._frequencies = {
            layer.rope: torch.tensor(layer.rope.inverse_frequencies, device=kernels.device)
            for layer in config.layers
        }
        ones = torch.ones(config.hidden_size, device=kernels.device)
        self._unit_norm = Norm(ones, 0 * ones if config.layer_norm else None, config.norm_eps)

    def embed(self, batch: Batch[DeviceAdapter]) -> torch.Tensor:
        """[tokens, hidden]"""
        token_ids, config = batch.token_ids, self.config
        edited = [(a.embedding, rows) for a, rows in batch.groups.items() if a.embedding]
        # An adapter's added tokens are past the base's table. Their rows are replaced below.
        known = token_ids.clamp_max(config.vocab_size - 1) if edited else token_ids
        x = self.kernels.embed(self.weights.embedding, known)
        for edit, rows in edited:
            index = torch.tensor(rows, device=x.device)
            x[index] = self._edit_embedding(edit, x[index], token_ids[index])
        if config.embedding_scale != 1:
            x *= config.embedding_scale
        if self.weights.positions is not None:
            x += self.kernels.embed(self.weights.positions, batch.attention.positions)
        if self._shard.size > 1:
            whole = x.new_zeros(len(x), config.hidden_size)
            whole[:, self._shard.hidden] = x
            x = self.group.sum(whole)
        for row, embeddings in batch.given:
            x[row : row + len(embeddings)] = embeddings
        return x

    def forward(
        self, residual: torch.Tensor, batch: Batch[DeviceAdapter], pool: Pool
    ) -> torch.Tensor:
        """From the embeddings, which it overwrites, to the normed [tokens, hidden].

        Writes the step's keys and values into the pool, and never waits for the device.
        """
        return self.run_layers(self.kernels, residual, self.angles(batch), batch, pool)

    def angles(self, batch: Batch[DeviceAdapter]) -> dict[Rope, torch.Tensor]:
        """For each kind of RoPE, the tokens' cosines and then their sines."""
        ropes = {}
        for rope, frequencies in self._frequencies.items():
            angles = batch.attention.positions[:, None] * frequencies
            ropes[rope] = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.magnitude
        return ropes

    def run_layers(
        self,
        kernels: Kernels,
        residual: torch.Tensor,
        ropes: Mapping[Rope, torch.Tensor],
        batch: Batch[DeviceAdapter],
        pool: Pool,
    ) -> torch.Tensor:
        """Only `kernels` touch a tensor, but for sums across ranks and Feature.QK_NORMS."""
        config, eps = self.config, self.config.norm_eps
        features = features_of(batch)
        lora, rescaled, own_norms, own_qk_norms = (
            batch.lora if feature in features else None
            for feature in (Feature.PROJECTIONS, Feature.RESCALED, Feature.NORMS, Feature.QK_NORMS)
        )

        def project(x: torch.Tensor, linear: Linear) -> torch.Tensor:
            y = kernels.project(x, linear, lora, pool)
            if rescaled:
                kernels.rescale(y, y, linear.widths, linear.first_target, rescaled, pool)
            return y

        def normalise(x: torch.Tensor, update: torch.Tensor | None, norm: Norm) -> torch.Tensor:
            y = kernels.add_norm(x, update, norm)
            if own_norms:
                unit = kernels.add_norm(x, None, self._unit_norm)
                kernels.rescale(y, unit, (config.hidden_size,), norm.target, own_norms, pool)
            return y

        def finish(update: torch.Tensor, norm: Norm | None) -> torch.Tensor:
            update = self.group.sum(update)
            return update if norm is None else normalise(update, None, norm)

        update = None  # a block's output, which the next norm adds to the residual
        for layer, form, kv in zip(self.weights.layers, self._forms, pool.kv, strict=True):
            qkv = project(normalise(residual, update, layer.attention_norm), layer.qkv)
            qk_norm = layer.qk_norm.weight if layer.qk_norm else None
            if own_qk_norms and layer.qk_norm:
                # The adapters' own weights cannot be applied inside the RoPE kernel.
                widths, unit = layer.qkv.widths[:2], self._norm_heads(qkv, layer.qk_norm)
                kernels.rescale(qkv, unit, widths, layer.qk_norm.target, own_qk_norms, pool)
                qk_norm = None
            x = kernels.rotate_and_store(qkv, ropes[form.rope], qk_norm, eps, kv, batch.attention)
            x = kernels.attention(x, kv, batch.attention, form.attention)
            update = finish(project(x, layer.out), layer.after_attention_norm)
            x = project(normalise(residual, update, layer.mlp_norm), layer.gate_up)
            x = project(kernels.activate(x, config.activation), layer.down)
            update = finish(x, layer.after_mlp_norm)
        return normalise(residual, update, self.weights.final_norm)

    def logits(
        self, hidden: torch.Tensor, adapters: Sequence[DeviceAdapter | None], pool: Pool
    ) -> torch.Tensor:
        """[rows, vocabulary] in fp32, on the first rank. The rows must have one head matrix."""
        kernels, head, first = self.kernels, self.weights.head, adapters[0]
        hidden, gain = hidden[:, self._shard.hidden].contiguous(), self.weights.head_gain
        if first and first.head and first.head.weight is not None:
            head = replace(head, weight=first.head.weight, widths=(first.vocab_size,), scales=None)
            gain = first.head.gain
        logits = kernels.matmul(hidden, head)

        groups: dict[DeviceAdapter, list[int]] = {}
        for row, adapter in enumerate(adapters):
            if adapter and (adapter.head or Feature.HEAD in adapter.features):
                groups.setdefault(adapter, []).append(row)
        for adapter, rows in groups.items():
            if (edit := adapter.head) and edit.rows is not None:
                index = torch.tensor(rows, device=hidden.device)
                logits[index[:, None], edit.token_ids] = hidden[index] @ edit.rows.T
        if any(Feature.HEAD in adapter.features for adapter in groups):
            lora = build_lora_batch(groups, kernels)
            kernels.add_lora(logits, hidden, head, lora, pool)
            kernels.rescale(logits, logits, head.widths, head.first_target, lora, pool)

        logits, cap = self.group.sum_on_first(logits.float()), self.config.logit_cap
        if gain is not None:
            logits *= gain
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _edit_embedding(
        self, edit: TableEdit, x: torch.Tensor, token_ids: torch.Tensor
    ) -> torch.Tensor:
        if edit.weight is not None:
            x = self.kernels.embed(edit.weight, token_ids)
        if edit.token_ids is not None and edit.rows is not None:
            at = torch.searchsorted(edit.token_ids, token_ids).clamp_max(len(edit.rows) - 1)
            x = torch.where((edit.token_ids[at] == token_ids)[:, None], edit.rows[at], x)
        for a, b, scale, gain in edit.deltas:
            x = x + scale * (a[token_ids].float() @ b)
            x = x if gain is None else x * gain
        return x.to(self.kernels.dtype)

    def _norm_heads(self, qkv: torch.Tensor, norm: Norm) -> torch.Tensor:
        """Norms q's and k's heads in place by the base's weights. Returns them before weighting."""
        config = self.config
        heads = qkv.unflatten(1, (-1, config.head_dim))
        unit = torch.rms_norm(heads.float(), (config.head_dim,), eps=norm.eps)
        queries, keys = slice(config.num_heads), slice(config.num_heads, -config.num_kv_heads)
        heads[:, queries] = unit[:, queries] * norm.weight[0]
        heads[:, keys] = unit[:, keys] * norm.weight[1]
        return unit.to(qkv.dtype).flatten(1)
