"""Runs all of a step's tokens as one row, with their positions and our paged attention.

That is right only for a model that mixes tokens nowhere but in transformers' attention hook.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import AttentionInterface, AttentionMaskInterface

from loraplex.kernels.batching import AXES, Batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Attention, Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature
from loraplex.layers.context import ForwardContext
from loraplex.layers.embedding import Embedding
from loraplex.layers.lm_head import LmHead
from loraplex.layers.rows import Rows
from loraplex.models.hosted.pictures import deep_features
from loraplex.models.hosted.stand_ins import EditedCall, RowLayer, current_pass
from loraplex.models.spec import ModelSpec, PagedKV

ATTENTION = "loraplex"
# Arguments of the attention hook that change nothing, or that the mask repeats.
INERT_ARGUMENTS = {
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
    spec: ModelSpec
    layout: Layout
    embedding: Embedding
    lm_head: LmHead
    kernels: Kernels
    waits: bool = False  # its code reads from the device

    def forward(self, x: torch.Tensor, batch: Batch[DeviceAdapter], pool: Pool) -> torch.Tensor:
        step = _Step(x, ForwardContext(self.kernels, batch, {}, pool), batch, self)
        step.text_arguments = deep_features(batch.given, x)
        return step.run(self.model, batch.token_ids, self.positions(batch))

    def can_capture(self, features: Feature) -> bool:
        return not self.waits and Feature.TORCH_MODULES not in features

    def positions(self, batch: Batch[DeviceAdapter]) -> torch.Tensor:
        """[1, tokens] or, for a model that places pictures, [AXES, 1, tokens]."""
        if batch.coordinates is not None:
            return batch.coordinates.T[:, None]
        is_placed = self.spec.vision and self.spec.vision.has_coordinates
        return batch.attention.positions.expand(*[AXES] if is_placed else [], 1, -1)

    def no_rope(self, num_tokens: int) -> torch.Tensor:
        """The model has applied its own RoPE, so the kernel's is a rotation by zero."""
        angles = torch.zeros(num_tokens, self.layout.caches[0].head_dim, device=self.kernels.device)
        angles[:, : angles.shape[1] // 2].fill_(1)
        return angles


def survey(model: Any, spec: ModelSpec, kernels: Kernels, pool: Pool, num_ranks: int) -> Layout:
    """Switches the model to our attention hook, and notes how it calls it. Raises if it calls it
    in a way that the kernels do not implement."""
    if not model._can_set_attn_implementation():
        raise NotPackableError("it has no attention hook")
    model.set_attn_implementation(ATTENTION)
    positions = torch.arange(_SURVEY_TOKENS, device=kernels.device)
    x = torch.ones(_SURVEY_TOKENS, spec.hidden_size, device=kernels.device, dtype=kernels.dtype)
    step = _Survey(x, Rows(kernels, pool), spec, num_ranks)
    step.run(model, positions, positions[None])
    if not step.layout.caches:
        raise NotPackableError("it never calls the attention hook")
    if len({cache[:3] for cache in step.layout.caches}) != 1:
        raise NotPackableError("its layers do not all have the same attention heads")
    step.layout.caches[0].check()
    return step.layout


class PackedPass:
    """A `ForwardPass` over one packed row."""

    def __init__(self, embeddings: torch.Tensor, rows: Rows | None = None) -> None:
        self.embeddings, self._rows = embeddings, rows
        self.text_arguments: Mapping[str, Any] = {}
        self._hidden: torch.Tensor | None = None

    def run(self, model: Any, token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        # With no mask, transformers would read the positions to look for packed sequences.
        mask = torch.ones(1, len(token_ids), dtype=torch.int64, device=token_ids.device)
        arguments = {"position_ids": positions, "attention_mask": mask, "use_cache": False}
        token = current_pass.set(self)
        try:
            with contextlib.suppress(_ReachedHeadError):
                model(input_ids=token_ids[None], **arguments)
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


def join_heads(qkv: Sequence[torch.Tensor]) -> torch.Tensor:
    """From the attention hook's three tensors to one row for each token."""
    return torch.cat([x[0].transpose(0, 1) for x in qkv], 1).flatten(1)


class _Step(PackedPass):
    def __init__(
        self,
        x: torch.Tensor,
        context: ForwardContext,
        batch: Batch[DeviceAdapter],
        way: PackedModel,
    ) -> None:
        super().__init__(x, context.rows)
        self._context, self._layout, self._no_rope = context, way.layout, way.no_rope(len(x))
        self._layers = zip(way.spec.kv_groups.slots, way.layout.scorings, strict=True)
        self._edited = [(a, own) for a, own in batch.groups.items() if a.parameters]

    def attend(self, qkv: Sequence[torch.Tensor], mask: Any, arguments: dict[str, Any]) -> Any:
        joined = join_heads(qkv).to(self._context.kernels.dtype).contiguous()
        out = self._context.attend(joined, self._no_rope, *next(self._layers))
        return out.view(1, len(out), -1, qkv[0].shape[-1]).to(qkv[0].dtype)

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


class _Survey(PackedPass):
    def __init__(self, embeddings: torch.Tensor, rows: Rows, spec: ModelSpec, ranks: int) -> None:
        super().__init__(embeddings, rows)
        self._vision, self._num_ranks, self.layout = spec.vision, ranks, Layout()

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
        if (sinks := arguments.pop("s_aux", None)) is not None:
            sinks = sinks.float().view(num_heads)
        for name in arguments.keys() - INERT_ARGUMENTS:
            if arguments[name] is not None:
                raise NotPackableError(f"its attention takes the argument {name}")
        heads = (num_heads * self._num_ranks, keys.shape[1] * self._num_ranks)
        self.layout.caches.append(PagedKV(*heads, head_dim, mask.window))
        sees_pictures = bool(self._vision and self._vision.is_bidirectional(mask.window))
        scoring = Attention(float(scale or head_dim**-0.5), mask.window, cap)
        self.layout.scorings.append(scoring._replace(sinks=sinks, sees_pictures=sees_pictures))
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


def _current() -> PackedPass:
    step = current_pass.get()
    assert isinstance(step, PackedPass)
    return step


AttentionInterface.register(ATTENTION, _attention_hook)
AttentionMaskInterface.register(ATTENTION, _mask_hook)
