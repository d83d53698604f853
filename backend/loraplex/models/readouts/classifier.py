"""A head that gives a logit for each class, of a whole text or of each of its tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from loraplex.layers.modules import TorchModule


@dataclass(frozen=True, eq=False)
class Classifier:
    weights: Mapping[str, torch.Tensor]  # in fp32, by their names in `network`
    network: Any  # from `head_network`. None on a decoder, whose head is one linear module
    labels: tuple[str, ...]
    per_token: bool
    activation: Literal["softmax", "sigmoid", "none"]
    pad_id: int | None

    @property
    def num_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.weights.values())

    def rows(self, prompt: Sequence[int], first: int) -> range:
        """The positions that it reads. The prompt's own tokens begin at `first`."""
        if self.per_token or self.network:
            return range(first * self.per_token, len(prompt))
        # As in transformers: the last token that is no padding, unless there are virtual ones.
        ends = (i for i in reversed(range(len(prompt))) if first or prompt[i] != self.pad_id)
        return range(last := next(ends, 0), last + 1)

    def __call__(self, hidden: torch.Tensor, token_ids: Sequence[int]) -> torch.Tensor:
        """[rows, classes], from those positions' fp32 states and their tokens."""
        own = {key: x.to(hidden.device, non_blocking=True) for key, x in self.weights.items()}
        if self.network is None:
            return nn.functional.linear(hidden, *own.values())
        ids = torch.tensor([token_ids]).to(hidden.device, non_blocking=True)
        inputs = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "inputs_embeds": hidden[None],
        }
        return torch.func.functional_call(self.network, own, (), inputs).logits.flatten(0, -2)

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        if self.activation == "none":
            return logits
        return logits.softmax(-1) if self.activation == "softmax" else logits.sigmoid()


class _GivenStates(nn.Module):
    """Takes an encoder's place in its class with a head, and keeps only its pooler."""

    def __init__(self, pooler: nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *_: Any, inputs_embeds: torch.Tensor, **__: Any) -> Any:
        pooled = None
        if isinstance(self.pooler, nn.Linear):  # as ALBERT has it
            pooled = self.pooler(inputs_embeds[:, 0]).tanh()
        elif self.pooler is not None:
            pooled = self.pooler(inputs_embeds)
        states: Any = {"last_hidden_state": inputs_embeds, "pooler_output": pooled}
        return BaseModelOutputWithPoolingAndCrossAttentions(**states)


def head_network(config: Any, *, per_token: bool) -> tuple[Any, tuple[TorchModule, ...]]:
    """transformers' own class for that task, without its encoder or any weights, and its modules.

    The last of those gives the logits.
    """
    kind = "Token" if per_token else "Sequence"
    with torch.device("meta"):
        network = getattr(transformers, f"AutoModelFor{kind}Classification").from_config(config)
    pooler = getattr(network.base_model, "pooler", None)
    setattr(network, network.base_model_prefix, _GivenStates(pooler))
    modules = []
    for name, module in network.named_modules():
        if shapes := {key: tuple(x.shape) for key, x in module.named_parameters(recurse=False)}:
            modules.append(TorchModule(name, isinstance(module, nn.Linear), shapes))
    modules.sort(key=lambda own: own.is_linear and own.out_features == config.num_labels)
    return network.eval(), tuple(modules)
