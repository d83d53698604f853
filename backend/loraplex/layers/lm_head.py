"""Turns hidden states into logits, with each row's adapter's changes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from loraplex.kernels.batching import build_lora_batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear, Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature
from loraplex.layers.sharding import Group


@dataclass(frozen=True)
class LmHead:
    linear: Linear
    kernels: Kernels
    columns: slice  # of the hidden states, which this rank multiplies
    group: Group
    gain: torch.Tensor | None = None  # on the logits, for a normed head
    cap: float | None = None  # a logit x becomes cap * tanh(x / cap)
    scale: float = 1.0  # on the logits, before the cap

    def logits(
        self, hidden: torch.Tensor, adapters: Sequence[DeviceAdapter | None], pool: Pool
    ) -> torch.Tensor:
        """Returns [rows, vocabulary] in fp32, which is complete only on the first rank.

        `adapters` has one entry for each row. All must use the same head matrix.
        """
        kernels, head, gain, first = self.kernels, self.linear, self.gain, adapters[0]
        hidden = hidden[:, self.columns].contiguous()
        if first and first.head and first.head.weight is not None:
            own, bias = first.head.weight, first.head.bias
            head = Linear(own, bias, head.in_features, (first.vocab_size,), head.first_target)
            gain = first.head.gain
        logits = kernels.matmul(hidden, head)

        groups: dict[DeviceAdapter, list[int]] = {}
        for row, adapter in enumerate(adapters):
            if adapter and (adapter.head or Feature.HEAD in adapter.features):
                groups.setdefault(adapter, []).append(row)
        for adapter, rows in groups.items():
            if (edit := adapter.head) and edit.rows is not None:
                index = torch.tensor(rows, device=hidden.device)
                own_logits = kernels.matmul_plain(hidden[index], edit.rows)
                logits[index[:, None], edit.token_ids] = own_logits
        if any(Feature.HEAD in adapter.features for adapter in groups):
            lora = build_lora_batch(groups, len(hidden), kernels)
            kernels.add_lora(logits, hidden, head, lora, pool)
            kernels.rescale(logits, logits, head.widths, head.first_target, lora, pool)

        logits = self.group.sum_on_first(logits.float())
        if gain is not None:
            logits *= gain
        if self.scale != 1:
            logits *= self.scale
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits


def norming_gain(head: torch.Tensor) -> torch.Tensor:
    """One over each row's length. Scaling the rows themselves would round them a second time."""
    lengths = torch.cat([rows.float().norm(dim=1) for rows in head.split(1024)])
    return 1 / lengths.clamp_min(1e-12)
