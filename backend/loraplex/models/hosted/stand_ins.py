"""Rewires a transformers model, so that its modules hand their work to the current forward pass.

Each module keeps its class and attributes, which model code may look at. Only its `forward` and its
matrices are replaced. transformers' code passes no context down, so a variable holds the pass.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch

from loraplex.kernels.layout import Linear
from loraplex.layers.adaptation import ParameterEdit
from loraplex.layers.embedding import Embedding
from loraplex.layers.experts import ExpertsLayer
from loraplex.layers.lm_head import LmHead
from loraplex.layers.modules import ExpertBank, Module
from loraplex.layers.rows import Rows
from loraplex.models.hosted.weights import HostedWeights, LazyWeight
from loraplex.models.protocol import WeightLoader
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError

# Computes one row of output for each row of its input tensors, given those rows' adapters.
RowLayer = Callable[..., torch.Tensor]
# Calls a module with some of its parameters changed.
EditedCall = Callable[[Mapping[str, ParameterEdit]], Any]


class ForwardPass(Protocol):
    """One call of the transformers model."""

    token_ids: torch.Tensor
    embeddings: torch.Tensor  # [tokens, hidden], with the adapters' changes

    def apply(self, layer: RowLayer, *inputs: torch.Tensor) -> torch.Tensor:
        """Calls `layer(rows, *inputs)`, perhaps together with other passes' inputs."""

    def call_module(self, name: str, call: EditedCall) -> Any:
        """Runs a norm or a router, with each token's adapter's own parameters for it."""

    def reach_head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Takes the LM head's input. What it returns, the model takes for the logits."""


current_pass: ContextVar[ForwardPass] = ContextVar("current_pass")


@dataclass(frozen=True, eq=False)
class _LinearLayer:
    linear: Linear

    def __call__(self, rows: Rows, x: torch.Tensor) -> torch.Tensor:
        return rows.linear(x.to(rows.kernels.dtype).contiguous(), self.linear)


def rewire(
    model: Any, spec: ModelSpec, weights: HostedWeights, loader: WeightLoader
) -> tuple[Embedding, LmHead]:
    """Packs every matrix and frees the original. The model then runs only inside a pass."""
    for module in spec.modules:
        if module.kind == "linear":
            linear = _pack([module], weights, loader)
            own = _replace_weight(model, module, weights)
            own.forward = partial(_linear, _LinearLayer(linear))
    for bank in spec.experts:
        _rewire_experts(model.get_submodule(bank.name), bank, weights, loader)
    for other in spec.torch_modules:
        own = model.get_submodule(other.name)
        own.forward = partial(_call_module, other.name, own, own.forward)

    embedding, lm_head = loader.embedding_and_head()
    table = replace(lm_head.linear, weight=embedding.table, scales=None)
    weights.now_packed([spec.embedding], table)
    weights.now_packed([spec.head], lm_head.linear)
    _replace_weight(model, spec.embedding, weights).forward = _embed
    _replace_weight(model, spec.head, weights).forward = _reach_head
    return embedding, lm_head


def _pack(modules: list[Module], weights: HostedWeights, loader: WeightLoader) -> Linear:
    linear = loader.linear(modules)
    weights.now_packed(modules, linear)
    return linear


def _replace_weight(model: Any, module: Module, weights: HostedWeights) -> Any:
    def read() -> torch.Tensor:
        return weights.weight(module).T if module.transposed else weights.weight(module)

    own = model.get_submodule(module.name)
    own._parameters["weight"] = LazyWeight.like(own.weight, read)
    return own


def _rewire_experts(
    experts: Any, bank: ExpertBank, weights: HostedWeights, loader: WeightLoader
) -> None:
    ups, downs = (
        [_pack(list(own), weights, loader) for own in bank.by_expert(modules)]
        for modules in (bank.ups, bank.downs)
    )
    for parameter in bank.parameters:
        experts._parameters[parameter] = getattr(experts, parameter).to("meta")
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    has_norm = getattr(experts, "has_post_expert_norm", False)
    layer = ExpertsLayer(
        ups, downs, activate, experts._apply_post_expert_norm if has_norm else None
    )

    def forward(*inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        return current_pass.get().apply(layer, *inputs, *named.values())

    experts.forward = forward


def _linear(layer: _LinearLayer, x: torch.Tensor) -> torch.Tensor:
    y = current_pass.get().apply(layer, x.reshape(-1, x.shape[-1]))
    return y.view(*x.shape[:-1], -1).to(x.dtype)


def _embed(token_ids: torch.Tensor) -> torch.Tensor:
    step = current_pass.get()
    if not torch.equal(token_ids.flatten(), step.token_ids):
        raise InvalidArgumentError(
            "the model swaps one of these tokens for another, as it does an image's placeholder. "
            "Leave placeholder tokens out of the prompt"
        )
    return step.embeddings.view(*token_ids.shape, -1).clone()


def _reach_head(hidden: torch.Tensor) -> torch.Tensor:
    return current_pass.get().reach_head(hidden.reshape(-1, hidden.shape[-1]))


def _call_module(name: str, module: Any, forward: Any, *inputs: Any, **named: Any) -> Any:
    def call(edits: Mapping[str, ParameterEdit]) -> Any:
        if not edits:
            return forward(*inputs, **named)
        own = dict(module._parameters)
        try:
            for key, (tensor, is_delta) in edits.items():
                value = own[key] + tensor if is_delta else tensor
                module._parameters[key] = value.to(own[key].dtype)
            return forward(*inputs, **named)
        finally:
            module._parameters.update(own)

    return current_pass.get().call_module(name, call)
