"""Runs all of a step's tokens as one row, with their positions and our paged attention.

That is right only for a model that mixes tokens nowhere but in transformers' attention hook.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import AttentionInterface, AttentionMaskInterface

from loraplex.kernels.batching import Batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Attention, Pool
from loraplex.layers.adaptation import DeviceAdapter
from loraplex.layers.embedding import Embedding
from loraplex.layers.lm_head import LmHead
from loraplex.layers.rows import Rows
from loraplex.models.hosted.stand_ins import EditedCall, RowLayer, current_pass
from loraplex.models.spec import PagedKV

ATTENTION = "loraplex"
# Arguments of the attention hook that change nothing, or that the mask repeats.
_INERT_ARGUMENTS = {
    *("dropout", "sliding_window", "position_ids", "cache_position", "use_cache", "is_causal"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    "logits_to_keep",
}
# Few models have a size of 13, so an axis of that length is the tokens'.
_SURVEY_TOKENS = 13
# A position past which no mask is likely to begin a new pattern.
_FAR = 2**17 + 5


class NotPackableError(Exception):
    """The model does something that one packed row cannot."""


class _ReachedHeadError(Exception):
    """Ends the forward pass, since the runner makes the logits."""


class _Mask(NamedTuple):
    window: int | None


@dataclass
class Layout:
    """What a survey of one short sequence found."""

    caches: list[PagedKV] = field(default_factory=list)  # for each call of the attention hook
    scorings: list[Attention] = field(default_factory=list)
    # For each norm and router, the axis of the tokens in each of its outputs.
    token_axes: dict[str, list[int]] = field(default_factory=dict)


@dataclass
class PackedModel:
    """A `Model`."""

    model: Any
    layout: Layout
    embedding: Embedding
    lm_head: LmHead
    kernels: Kernels

    def forward(self, x: torch.Tensor, batch: Batch[DeviceAdapter], pool: Pool) -> torch.Tensor:
        adapters = [run.adapter for run in batch.runs for _ in run.token_ids]
        step = _Step(x, Rows(self.kernels, pool, adapters), batch, self.layout)
        return step.run(self.model, batch.token_ids, batch.attention.positions)


def survey(model: Any, kernels: Kernels, pool: Pool, hidden_size: int) -> Layout:
    """Switches the model to our attention hook, and notes how it calls it. Raises if it calls it
    in a way that the kernels do not implement."""
    if not model._can_set_attn_implementation():
        raise NotPackableError("it has no attention hook")
    model.set_attn_implementation(ATTENTION)
    positions = torch.arange(_SURVEY_TOKENS, device=kernels.device)
    x = torch.ones(_SURVEY_TOKENS, hidden_size, device=kernels.device, dtype=kernels.dtype)
    step = _Survey(x, Rows(kernels, pool, [None] * _SURVEY_TOKENS))
    step.run(model, positions, positions)
    if not step.layout.caches:
        raise NotPackableError("it never calls the attention hook")
    if len({cache[:3] for cache in step.layout.caches}) != 1:
        raise NotPackableError("its layers do not all have the same attention heads")
    step.layout.caches[0].check()
    return step.layout


class _Pass:
    """A `ForwardPass` over one packed row."""

    def __init__(self, embeddings: torch.Tensor, rows: Rows) -> None:
        self.embeddings, self._rows = embeddings, rows
        self._hidden: torch.Tensor | None = None

    def run(self, model: Any, token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        self.token_ids, token = token_ids, current_pass.set(self)
        try:
            with contextlib.suppress(_ReachedHeadError):
                model(input_ids=token_ids[None], position_ids=positions[None], use_cache=False)
        finally:
            current_pass.reset(token)
        assert self._hidden is not None
        return self._hidden

    def apply(self, layer: RowLayer, *inputs: torch.Tensor) -> torch.Tensor:
        if len(inputs[0]) != len(self.embeddings):
            raise NotPackableError("one of its modules has other than one row for each token")
        return layer(self._rows, *inputs)

    def call_module(self, name: str, call: EditedCall) -> Any:
        return call({})

    def reach_head(self, hidden: torch.Tensor) -> torch.Tensor:
        self._hidden = hidden
        raise _ReachedHeadError

    def mask(self, mask_function: Callable[..., torch.Tensor], window: int | None) -> Any:
        return None

    def attend(self, qkv: Sequence[torch.Tensor], mask: Any, arguments: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Step(_Pass):
    def __init__(
        self, embeddings: torch.Tensor, rows: Rows, batch: Batch[DeviceAdapter], layout: Layout
    ) -> None:
        super().__init__(embeddings, rows)
        self._batch, self._layout, self._layers = batch, layout, itertools.count()
        self._edited = [(a, own) for a, own in rows.groups.items() if a.parameters]
        # The model has applied its own RoPE, so the kernel's is a rotation by zero.
        head_dim = layout.caches[0].head_dim
        self._no_rope = torch.zeros(len(embeddings), head_dim, device=embeddings.device)
        self._no_rope[:, : head_dim // 2] = 1

    def attend(self, qkv: Sequence[torch.Tensor], mask: Any, arguments: dict[str, Any]) -> Any:
        layer, kernels, tokens = next(self._layers), self._rows.kernels, self._batch.attention
        kv = self._rows.pool.kv[layer]
        joined = torch.cat([x[0].transpose(0, 1) for x in qkv], 1).flatten(1).to(kernels.dtype)
        queries = kernels.rotate_and_store(joined.contiguous(), self._no_rope, None, 0, kv, tokens)
        out = kernels.attention(queries, kv, tokens, self._layout.scorings[layer])
        return out.view(1, *queries.shape).to(qkv[0].dtype)

    def call_module(self, name: str, call: EditedCall) -> Any:
        """Each adapter that changes the module costs one more call of it."""
        result = call({})
        for adapter, rows in self._edited:
            if edits := adapter.parameters.get(name):
                index = torch.tensor(rows, device=self.embeddings.device)
                (outputs, form), own = tree_flatten(result), tree_flatten(call(edits))[0]
                parts = zip(outputs, own, self._layout.token_axes[name], strict=True)
                merged = [x.index_copy(at, index, y.index_select(at, index)) for x, y, at in parts]
                result = tree_unflatten(merged, form)
        return result


class _Survey(_Pass):
    def __init__(self, embeddings: torch.Tensor, rows: Rows) -> None:
        super().__init__(embeddings, rows)
        self.layout = Layout()

    def mask(self, mask_function: Callable[..., torch.Tensor], window: int | None) -> _Mask:
        """No short comparison would show a window or a chunk, so this asks the mask itself."""
        zero = torch.tensor(0)
        for position in (3, (window or 0) + 1, _FAR):
            keys = torch.arange(position + 2)
            expected = (keys <= position) & (keys > position - (window or _FAR + 1))
            seen = mask_function(zero, zero, torch.tensor(position), keys)
            if not torch.equal(seen.cpu(), expected):
                return _Mask(-1)  # which matters only if a layer uses it
        return _Mask(window)

    def attend(self, qkv: Sequence[torch.Tensor], mask: Any, arguments: dict[str, Any]) -> Any:
        queries, keys, values = qkv
        if not isinstance(mask, _Mask) or mask.window == -1:
            raise NotPackableError("its attention mask is neither causal nor a sliding window")
        if keys.shape != values.shape or keys.shape[::2] != (1, _SURVEY_TOKENS):
            raise NotPackableError("its keys and values are not one pair for each token")
        _, num_heads, _, head_dim = queries.shape
        scale, cap = arguments.pop("scaling", None), arguments.pop("softcap", None)
        for name in arguments.keys() - _INERT_ARGUMENTS:
            if arguments[name] is not None:
                raise NotPackableError(f"its attention takes the argument {name}")
        self.layout.caches.append(PagedKV(num_heads, keys.shape[1], head_dim, mask.window))
        self.layout.scorings.append(Attention(float(scale or head_dim**-0.5), mask.window, cap))
        return queries.transpose(1, 2).contiguous()

    def call_module(self, name: str, call: EditedCall) -> Any:
        result = call({})
        shapes = [list(getattr(output, "shape", ())) for output in tree_flatten(result)[0]]
        if all(shape.count(_SURVEY_TOKENS) == 1 for shape in shapes):
            self.layout.token_axes[name] = [shape.index(_SURVEY_TOKENS) for shape in shapes]
        return result


def _attention_hook(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **arguments: Any
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, head_dim], and returns [1, tokens, heads, head_dim]."""
    return _current().attend((query, key, value), attention_mask, arguments), None


def _mask_hook(mask_function: Any, local_size: int | None = None, **_: Any) -> Any:
    return _current().mask(mask_function, local_size)


def _current() -> _Pass:
    step = current_pass.get()
    assert isinstance(step, _Pass)
    return step


AttentionInterface.register(ATTENTION, _attention_hook)
AttentionMaskInterface.register(ATTENTION, _mask_hook)
