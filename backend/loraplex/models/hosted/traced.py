"""Runs a packed model's layers as kernel calls alone, which the CPU back end replays in one call.

The model's code runs once, under `Shadows`. Its arithmetic between two projections then becomes one
`RowProgram`. Through Python, that code takes four fifths of a lone request's time.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from loraplex.kernels.batching import AXES, Batch
from loraplex.kernels.cpu.backend import CpuKernels
from loraplex.kernels.cpu.elementwise import RowProgram
from loraplex.kernels.layout import Attention, CacheSlot, Linear, Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature, features_of
from loraplex.layers.context import ForwardContext
from loraplex.layers.embedding import Embedding
from loraplex.layers.lm_head import LmHead
from loraplex.models.hosted.packed import PackedModel, PackedPass, join_heads
from loraplex.models.hosted.row_graph import Value, translate
from loraplex.models.hosted.shadows import TOKENS, NotTraceableError, Shadows
from loraplex.models.hosted.stand_ins import LinearLayer, RowLayer

_NO_ROPE = "no rope"


class _Call(NamedTuple):
    run: Callable[..., Sequence[torch.Tensor]]  # gets the context and the inputs
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    spent: Sequence[Value] = ()  # the inputs that no later call needs


class _Axes(NamedTuple):
    """Stands for an argument that holds positions: the axis of each, without the tokens' own."""

    numbers: torch.Tensor


class _PositionCall(NamedTuple):
    """A module that makes tables from positions alone, such as RoPE's. Torch runs it each step."""

    forward: Callable[..., Any]
    arguments: Any
    outputs: list[Value]

    def __call__(self, positions: torch.Tensor) -> Any:
        """`positions` is [axes, tokens]."""
        inputs, named = self.arguments

        def real(x: Any) -> Any:
            return positions[x.numbers] if isinstance(x, _Axes) else x

        return self.forward(*map(real, inputs), **{key: real(x) for key, x in named.items()})


@dataclass
class TracedModel:
    """A `Model`, and `Replayable`."""

    packed: PackedModel
    embedding: Embedding
    lm_head: LmHead
    first: Value  # the embeddings
    position_calls: Sequence[_PositionCall]
    calls: Sequence[_Call]

    def forward(self, x: torch.Tensor, batch: Batch[DeviceAdapter], pool: Pool) -> torch.Tensor:
        if not self.can_replay(batch):
            return self.packed.forward(x, batch, pool)
        context = ForwardContext(self.packed.kernels, batch, self.token_inputs(batch), pool)
        return self.run_layers(context, x)

    def can_capture(self, features: Feature) -> bool:
        return False

    def can_replay(self, batch: Batch[DeviceAdapter]) -> bool:
        has_deep_features = any(x.shape[1] > self.first.width for _, x in batch.given)
        needs_torch = features_of(batch.groups) & (Feature.TORCH_MODULES | Feature.INPUT_GAINS)
        return not needs_torch and not has_deep_features

    def token_inputs(self, batch: Batch[DeviceAdapter]) -> Mapping[Hashable, torch.Tensor]:
        positions, count = self.packed.positions(batch).flatten(0, -2), len(batch.token_ids)
        tables: dict[Hashable, torch.Tensor] = {_NO_ROPE: self.packed.no_rope(count)}
        for call in self.position_calls:
            for value, table in zip(call.outputs, tree_leaves(call(positions)), strict=True):
                tables[value] = table.movedim(-2, 0).reshape(count, -1).contiguous()
        return tables

    def run_layers(self, context: ForwardContext, x: torch.Tensor) -> torch.Tensor:
        live = {**context.token_inputs, self.first: x}
        for run, inputs, outputs, spent in self.calls:
            live.update(zip(outputs, run(context, *(live[own] for own in inputs)), strict=True))
            for value in spent:  # so that its buffer is used again
                del live[value]
        return live[self.calls[-1].outputs[-1]]


def trace(way: PackedModel) -> TracedModel:
    """Raises for a model whose code does what a `RowProgram` cannot."""
    vision, shadows = way.spec.vision, Shadows()
    x, token_ids = torch.zeros(TOKENS, way.spec.hidden_size), torch.arange(TOKENS)
    is_placed = vision is not None and vision.has_coordinates
    positions = torch.arange(TOKENS).repeat(*[AXES] if is_placed else [], 1, 1)
    first, axes = shadows.enter(x), shadows.enter(positions, positions.ndim - 1)
    shadows.obscure(token_ids)
    tracer = _Tracer(x, way, shadows, axes)
    with ExitStack() as undo:
        for module in way.model.modules():
            is_table = type(module) is torch.nn.Embedding and "forward" not in vars(module)
            if is_table or "RotaryEmbedding" in type(module).__name__:
                module.forward = partial(tracer.call_with_positions, module.forward)
                undo.callback(delattr, module, "forward")
        with shadows:
            last = shadows.whole(tracer.run(way.model, token_ids, positions))
    calls = _schedule(tracer.calls, last)
    return TracedModel(way, way.embedding, way.lm_head, first, tracer.position_calls, calls)


class _Tracer(PackedPass):
    """The tensors' own values do not matter, so nothing is computed."""

    def __init__(self, x: torch.Tensor, way: PackedModel, shadows: Shadows, axes: Value) -> None:
        super().__init__(x)
        self._shadows, self._axes = shadows, axes
        self._layers = zip(way.spec.kv_groups.slots, way.layout.scorings, strict=True)
        self.calls: list[_Call] = []
        self.position_calls: list[_PositionCall] = []

    def apply(self, layer: RowLayer, *inputs: torch.Tensor) -> torch.Tensor:
        if not isinstance(layer, LinearLayer):
            raise NotTraceableError("it has experts")
        return self._call(partial(_project, layer.linear), inputs[0], sum(layer.linear.widths))

    def attend(self, qkv: Sequence[torch.Tensor], mask: Any, arguments: dict[str, Any]) -> Any:
        _, heads, _, dim = qkv[0].shape
        out = self._call(partial(_attend, *next(self._layers)), join_heads(qkv), heads * dim)
        return out.view(1, TOKENS, heads, dim)

    def call_with_positions(self, forward: Any, *inputs: Any, **named: Any) -> Any:
        arguments = [*map(self._stand_in, inputs)], {k: self._stand_in(x) for k, x in named.items()}
        call = _PositionCall(forward, arguments, [])
        result = call(torch.arange(TOKENS).repeat(self._axes.width, 1))
        result = tree_map_only(torch.Tensor, torch.Tensor.clone, result)  # it may be of a buffer
        for table in tree_leaves(result):
            if table.dtype != torch.float32 or table.shape[-2:-1] != (TOKENS,):
                raise NotTraceableError("its position tables are not one row for each token")
            call.outputs.append(self._shadows.enter(table, table.ndim - 2))
        self.position_calls.append(call)
        return result

    def _stand_in(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        if argument.is_floating_point():  # RoPE wants the hidden states only for their dtype
            return torch.empty(0, dtype=argument.dtype)
        columns = self._shadows.columns(argument)
        if columns is None or argument.shape[-1:] != (TOKENS,):
            raise NotTraceableError("it looks up something other than the tokens' own positions")
        return _Axes(columns[..., 0] - self._axes.start)

    def _call(self, run: Any, rows: torch.Tensor, width: int) -> torch.Tensor:
        source, out = self._shadows.whole(rows), torch.zeros(TOKENS, width)
        self.calls.append(_Call(run, [source], [self._shadows.enter(out)]))
        return out


def _schedule(layers: Sequence[_Call], last: Value) -> list[_Call]:
    """Puts a program before each layer, with all the arithmetic that its input still needs."""
    done: set[Value] = set()
    groups = []
    for wanted in (*(layer.inputs[0] for layer in layers), last):
        found, stack = set(), [wanted]
        while stack:
            if (value := stack.pop()).opcode is not None and value not in done:
                done.add(value)
                found.add(value)
                stack += value.sources
        groups.append(sorted(found, key=lambda value: value.start))
    inputs = [
        [*{own: 0 for x in group for own in x.sources if own not in group}] for group in groups
    ]
    needed = {last, *(layer.inputs[0] for layer in layers), *(x for own in inputs for x in own)}

    calls = []
    for group, own, layer in zip(groups, inputs, (*layers, None), strict=True):
        if outputs := [value for value in group if value in needed]:
            calls.append(_Call(partial(_map_rows, translate(group, own, outputs)), own, outputs))
        calls += [layer] if layer else []
    if calls[-1].outputs[-1] is not last:
        raise NotTraceableError("its last layer does not lead to its LM head")
    last_uses = {value: index for index, call in enumerate(calls) for value in call.inputs}
    return [
        call._replace(spent=[value for value in call.inputs if last_uses[value] == index])
        for index, call in enumerate(calls)
    ]


def _project(linear: Linear, context: ForwardContext, x: torch.Tensor) -> list[torch.Tensor]:
    return [context.linear(x, linear)]


def _attend(
    slot: CacheSlot, scoring: Attention, context: ForwardContext, qkv: torch.Tensor
) -> list[torch.Tensor]:
    return [context.attend(qkv, context.token_inputs[_NO_ROPE], slot, scoring)]


def _map_rows(program: RowProgram, context: ForwardContext, *inputs: torch.Tensor) -> Any:
    assert isinstance(context.kernels, CpuKernels)
    return context.kernels.map_rows(program, *inputs)
