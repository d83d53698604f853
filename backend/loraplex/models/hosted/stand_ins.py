"""Rewires a transformers model, so that its modules hand their work to the current forward pass.

Each module keeps its class and attributes, which model code may look at. Only its `forward` is
replaced. transformers' code passes no context down, so a variable holds the pass.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from loraplex.kernels.layout import Linear
from loraplex.layers.adaptation import ParameterEdit
from loraplex.layers.experts import ExpertsLayer
from loraplex.layers.modules import ExpertBank, Module
from loraplex.layers.rows import Rows
from loraplex.layers.sharding import Group, Shard
from loraplex.models.hosted.inventory import has_post_norm
from loraplex.models.protocol import WeightLoader
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError

# Computes one row of output for each row of its input tensors, given those rows' adapters.
RowLayer = Callable[..., torch.Tensor]
# Calls a module with some of its parameters changed.
EditedCall = Callable[[Mapping[str, ParameterEdit]], Any]


class ForwardPass(Protocol):
    """One call of the transformers model."""

    embeddings: torch.Tensor  # [tokens, hidden], with the adapters' changes
    text_arguments: Mapping[str, Any]  # for the language model inside a multimodal one

    def apply(self, layer: RowLayer, *inputs: torch.Tensor) -> torch.Tensor:
        """Calls `layer(rows, *inputs)`, perhaps together with other passes' inputs."""

    def call_module(self, name: str, call: EditedCall) -> Any:
        """Runs a norm or a router, with each token's adapter's own parameters for it."""

    def reach_head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Takes the LM head's input. What it returns, the model takes for the logits."""


current_pass: ContextVar[ForwardPass] = ContextVar("current_pass")


@dataclass(frozen=True, eq=False)
class LinearLayer:
    linear: Linear

    def __call__(self, rows: Rows, x: torch.Tensor) -> torch.Tensor:
        return rows.linear(x.to(rows.kernels.dtype).contiguous(), self.linear)


@dataclass(frozen=True, eq=False)
class _SplitLayer:
    """One rank's part of a linear module."""

    own: LinearLayer
    module: Module
    shard: Shard
    group: Group

    def __call__(self, rows: Rows, x: torch.Tensor) -> torch.Tensor:
        (axis, _, is_hidden), width = self.module.split, self.module.out_features
        if axis == "outputs":
            y = self.own(rows, x)
            return self.group.gather(y, self.shard.span(width), width) if is_hidden else y
        x = x[:, self.shard.span(x.shape[1])] if is_hidden else x
        if x.shape[1] != self.own.linear.in_features:
            raise InvalidArgumentError(f"the model's tp_plan does not fit {self.module.name}")
        return self.group.sum(self.own(rows, x))


def rewire(model: Any, spec: ModelSpec, loader: WeightLoader) -> None:
    """Packs every matrix. The model then runs only inside a pass."""
    for module in spec.modules:
        if module.kind == "linear":
            whole = LinearLayer(loader.linear([module]))
            is_split = module.split.axis and loader.shard.size > 1
            layer = _SplitLayer(whole, module, loader.shard, loader.group) if is_split else whole
            model.get_submodule(module.name).forward = partial(_linear, layer)
    for bank in spec.experts:
        _rewire_experts(model.get_submodule(bank.name), bank, loader)
    for other in spec.torch_modules:
        own = model.get_submodule(other.name)
        own.forward = partial(_call_module, other.name, own, own.forward)
    for name in (spec.embedding.name, *spec.embedding_copies):
        model.get_submodule(name).forward = _embed
    if spec.generates:
        model.get_submodule(spec.head.name).forward = _reach_head
    if spec.vision:
        model.get_decoder().register_forward_pre_hook(_add_text_arguments, with_kwargs=True)


def _rewire_experts(experts: Any, bank: ExpertBank, loader: WeightLoader) -> None:
    ups, downs = (
        loader.kernels.stack([loader.linear(own) for own in bank.by_expert(modules)])
        for modules in (bank.ups, bank.downs)
    )
    layer = ExpertsLayer(
        ups,
        downs,
        experts._apply_gate if experts.has_gate else experts.act_fn,
        loader.group if bank.downs[0].split.axis else Group(),
        experts._apply_post_expert_norm if has_post_norm(experts) else None,
    )

    def forward(*inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        return current_pass.get().apply(layer, *inputs, *named.values())

    experts.forward = forward


def _linear(layer: RowLayer, x: torch.Tensor) -> torch.Tensor:
    y = current_pass.get().apply(layer, x.reshape(-1, x.shape[-1]))
    return y.view(*x.shape[:-1], -1).to(x.dtype)


def _embed(token_ids: torch.Tensor) -> torch.Tensor:
    """The ids are not looked at. Any that the model swaps for others, `Embedding` has swapped."""
    embeddings = current_pass.get().embeddings
    return embeddings.view(*token_ids.shape, embeddings.shape[1]).clone()


def _add_text_arguments(_: Any, inputs: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return inputs, {**named, **current_pass.get().text_arguments}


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
