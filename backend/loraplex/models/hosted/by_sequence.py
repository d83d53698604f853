"""Runs each sequence through the model's own code, with its own transformers cache.

Each sequence's pass is a greenlet, which pauses at every projection. So the projections and their
LoRA still run once for the whole batch, and only the code between them runs for each sequence.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]
from transformers import DynamicCache, EncoderDecoderCache

from loraplex.kernels.batching import Batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature
from loraplex.layers.embedding import Embedding
from loraplex.layers.lm_head import LmHead
from loraplex.layers.rows import Rows
from loraplex.models.hosted.encoder import encoder_inputs
from loraplex.models.hosted.history import Adapters, History
from loraplex.models.hosted.pictures import deep_features, token_types
from loraplex.models.hosted.stand_ins import EditedCall, RowLayer, current_pass
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError

# What models call their cache, both as an argument and as an output.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Mode(NamedTuple):
    """What a model's cache can be trusted with."""

    # The new tokens that it takes on top of earlier ones: any number, one, or none at all.
    # For more, the sequence is computed again from its start.
    resumes: Literal["chunks", "tokens", "never"]
    takes_positions: bool = False  # the model cannot tell them from its cache


# Fastest first.
MODES = (
    *(Mode("chunks"), Mode("chunks", True)),
    *(Mode("tokens"), Mode("tokens", True)),
    Mode("never"),
)


@dataclass
class SequenceModel:
    """A `Model`. The pool's pages only account for its caches, which torch allocates."""

    model: Any
    spec: ModelSpec
    mode: Mode
    embedding: Embedding
    lm_head: LmHead
    kernels: Kernels

    def forward(self, x: torch.Tensor, batch: Batch[DeviceAdapter], pool: Pool) -> torch.Tensor:
        passes, row = [], 0
        for _, group in groupby(batch.runs, lambda run: id(run.state)):
            runs = list(group)  # several, if an activated LoRA begins in this step
            assert runs[0].state is not None
            history = runs[0].state.setdefault("history", History())
            history.cut(runs[0].start)
            assert len(history.token_ids) == runs[0].start
            count = sum(len(run.token_ids) for run in runs)
            history.extend(runs, x[row : row + count].clone())
            passes.append(_SequencePass(self, history, count))
            row += count
        # Without a cache, a model may keep a sequence's state in its modules.
        for some in [[one] for one in passes] if self.mode.resumes == "never" else [passes]:
            self._run_together(some, pool)
        return torch.cat([each.hidden for each in passes])

    def can_capture(self, features: Feature) -> bool:
        return False

    @cached_property
    def cache_name(self) -> str:
        parameters = inspect.signature(self.model.forward).parameters
        return next((name for name in _CACHE_NAMES if name in parameters), "past_key_values")

    def _run_together(self, passes: Sequence["_SequencePass"], pool: Pool) -> None:
        waiting: list[_SequencePass] = []
        last_adapters, rows = None, Rows(self.kernels, pool)
        try:
            waiting += (each for each in passes if each.resume())
            while waiting:
                # Whichever is furthest behind chooses, so that the others can be caught up with.
                layer = min(waiting, key=lambda each: each.num_calls).layer
                due = [each for each in waiting if each.layer is layer]
                counts = [len(each.inputs[0]) for each in due]
                pairs = zip(due, counts, strict=True)
                adapters = [adapter for each, count in pairs for adapter in each.adapters_of(count)]
                if adapters != last_adapters:
                    last_adapters, rows = adapters, Rows.of(self.kernels, pool, adapters)
                inputs = map(torch.cat, zip(*(each.inputs for each in due), strict=True))
                for each, result in zip(due, layer(rows, *inputs).split(counts), strict=True):
                    if not each.resume(result):
                        waiting.remove(each)
        finally:
            for each in passes:
                each.close()


class _SequencePass:
    """A `ForwardPass` over one sequence's new tokens, or over all of them."""

    hidden: torch.Tensor  # of the new tokens
    layer: RowLayer  # that it is waiting for, with its inputs
    inputs: tuple[torch.Tensor, ...]

    def __init__(self, owner: SequenceModel, history: History, num_new: int) -> None:
        self._owner, self._history, self._num_new = owner, history, num_new
        # Taken out, so that a pass that fails leaves no cache that is half updated.
        self._cache, history.cache = history.cache, None
        if owner.mode.resumes == "tokens" and num_new > 1:
            self._cache = None
        if self._cache is None:
            history.embeddings = [torch.cat(history.embeddings)]
        self.embeddings = history.embeddings[-1]
        self._span = range(len(history.token_ids))[-len(self.embeddings) :]
        given = [(at - self._span.start, x) for at, x in history.given if at in self._span]
        self.text_arguments: Mapping[str, Any] = deep_features(given, self.embeddings)
        self.num_calls = 0
        self._greenlet: Any = greenlet(self._run)

    def resume(self, *result: torch.Tensor) -> bool:
        """Runs it up to its next projection. Returns False if it ended instead."""
        self._greenlet.switch(*result)
        return not self._greenlet.dead

    def close(self) -> None:
        self._greenlet.throw()
        self._greenlet = None

    def adapters_of(self, num_rows: int) -> Adapters:
        """A module may get other rows than the tokens', such as one for each head."""
        adapters = self._history.adapters
        if adapters[0] is adapters[-1]:
            return adapters[-1:] * num_rows
        if num_rows not in (len(self.embeddings), len(adapters)):
            raise InvalidArgumentError("an activated LoRA is not implemented for this model")
        return adapters[-num_rows:]

    def apply(self, layer: RowLayer, *inputs: torch.Tensor) -> torch.Tensor:
        self.layer, self.inputs, self.num_calls = layer, inputs, self.num_calls + 1
        parent: Any = getcurrent().parent
        return parent.switch()

    def call_module(self, name: str, call: EditedCall) -> Any:
        adapter = self._history.adapters[-1]
        return call(adapter.parameters.get(name, {}) if adapter else {})

    def reach_head(self, hidden: torch.Tensor) -> torch.Tensor:
        # An encoder-decoder's source has rows in the step, but no head reads them.
        unread = max(0, self._num_new - len(hidden))
        self.hidden = torch.nn.functional.pad(hidden[-self._num_new :], (0, 0, unread, 0))
        # The pass goes on to its end, where the model returns its cache.
        return hidden.new_zeros(1, 1, self._owner.embedding.module.in_features)

    def _run(self) -> None:
        owner, history, device = self._owner, self._history, self.embeddings.device
        current_pass.set(self)  # each greenlet has its own variables
        if owner.spec.kind == "encoder":
            inputs = encoder_inputs(owner.model, history.token_ids, history.token_types, device)
            self.hidden = owner.model(**inputs).last_hidden_state[0]
            return
        arguments: dict[str, Any] = {"use_cache": owner.mode.resumes != "never"}
        if (cache := self._prefix_cache() if self._cache is None else self._cache) is not None:
            arguments[owner.cache_name] = cache
        token_ids = torch.tensor([history.token_ids[self._span.start :]], device=device)
        inputs = (
            self._decoder_inputs(token_ids) if history.source_length else self._inputs(token_ids)
        )
        output = owner.model(**inputs, **arguments)
        if arguments["use_cache"]:
            history.cache = output[owner.cache_name]

    def _inputs(self, token_ids: torch.Tensor) -> dict[str, Any]:
        owner, history, span, device = self._owner, self._history, self._span, token_ids.device
        inputs = {
            "input_ids": token_ids,
            **token_types(owner.spec.vision, history.pictures, span, device),
        }
        if history.coordinates:
            points = torch.tensor(history.coordinates[span.start :], device=device)
            inputs["position_ids"] = points.T[:, None]
        elif owner.mode.takes_positions:
            before = 0 if history.prefix is None else len(history.prefix)
            inputs["position_ids"] = (
                before + torch.arange(span.start, span.stop, device=device)[None]
            )
        return inputs

    def _decoder_inputs(self, token_ids: torch.Tensor) -> dict[str, Any]:
        """Runs the encoder first, if the pass begins with the source."""
        history, length = self._history, self._history.source_length
        if self._span.start == 0:
            self.embeddings, rest = self.embeddings[:length], self.embeddings[length:]
            history.encoded = self._owner.model.get_encoder()(input_ids=token_ids[:, :length])
            self.embeddings, token_ids = rest, token_ids[:, length:]
        return {"encoder_outputs": history.encoded, "decoder_input_ids": token_ids}

    def _prefix_cache(self) -> Any:
        if (prefix := self._history.prefix) is None:
            return None
        is_pair = self._history.source_length > 0
        cache = DynamicCache() if is_pair else DynamicCache(config=self._owner.model.config)
        for layer, (keys, values) in enumerate(prefix.to(self.embeddings).permute(1, 2, 3, 0, 4)):
            cache.update(keys[None], values[None], layer)
        return EncoderDecoderCache(cache, DynamicCache()) if is_pair else cache
