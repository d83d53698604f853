"""Looks up each token's embedding, with its adapter's changes."""

from dataclasses import dataclass

import torch

from loraplex.kernels.batching import Batch
from loraplex.kernels.interface import Kernels
from loraplex.layers.adaptation import DeviceAdapter, TableEdit
from loraplex.layers.coded import CodedTable
from loraplex.layers.modules import Module
from loraplex.layers.sharding import Group, Shard


@dataclass(frozen=True)
class Embedding:
    """Under tensor parallelism a rank holds some columns of each table."""

    module: Module
    table: torch.Tensor | CodedTable  # packed
    kernels: Kernels
    shard: Shard
    group: Group
    scale: float = 1.0
    positions: torch.Tensor | None = None  # a learned position embedding, packed
    swaps: tuple[tuple[int, int], ...] = ()  # tokens that the model looks up as others

    def forward(self, batch: Batch[DeviceAdapter]) -> torch.Tensor:
        """Returns [tokens, hidden] on every rank."""
        token_ids, hidden_size = batch.token_ids, self.module.out_features
        for token, other in self.swaps:
            token_ids = token_ids.masked_fill(batch.token_ids == token, other)
        edited = [(a.embedding, rows) for a, rows in batch.groups.items() if a.embedding]
        # An adapter's added tokens are past the base's table. Their rows are replaced below.
        known = token_ids.clamp_max(self.module.in_features - 1) if edited else token_ids
        if isinstance(self.table, CodedTable):
            x = self.table.look_up(known).to(self.kernels.dtype)
        else:
            x = self.kernels.embed(self.table, known)
        for edit, rows in edited:
            index = torch.tensor(rows, device=x.device)
            x[index] = self._apply(edit, x[index], token_ids[index])
        if self.scale != 1:
            x *= self.scale
        columns = self.shard.span(hidden_size)
        for row, embeddings in batch.given:
            x[row : row + len(embeddings)] = embeddings[:, columns]
        if self.positions is not None:
            x += self.kernels.embed(self.positions, batch.attention.positions)
        return self.group.gather(x, columns, hidden_size) if self.shard.size > 1 else x

    def _apply(self, edit: TableEdit, x: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
        if edit.weight is not None:
            x = self.kernels.embed(edit.weight, token_ids)
        if edit.token_ids is not None and edit.rows is not None:
            at = torch.searchsorted(edit.token_ids, token_ids).clamp_max(len(edit.rows) - 1)
            x = torch.where((edit.token_ids[at] == token_ids)[:, None], edit.rows[at], x)
        for a, b, scale, gain in edit.deltas:
            x = x + scale * self.kernels.matmul_plain(a[token_ids].float().contiguous(), b.T)
            x = x if gain is None else x * gain
        return x.to(self.kernels.dtype)
