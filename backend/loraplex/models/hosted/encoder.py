"""Runs all of a step's texts through an encoder as one row, with no padding.

Only attention runs for each text apart. Each text is whole in its step, so nothing is cached.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.nn import functional

from loraplex.kernels.batching import Batch
from loraplex.kernels.layout import Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature, features_of
from loraplex.layers.embedding import Embedding
from loraplex.layers.lm_head import LmHead
from loraplex.layers.rows import Rows
from loraplex.models.hosted.inventory import first_position
from loraplex.models.hosted.packed import INERT_ARGUMENTS, NotPackableError, PackedPass
from loraplex.models.hosted.stand_ins import EditedCall, current_pass


def encoder_inputs(
    model: Any, token_ids: Sequence[int], types: Sequence[int], device: torch.device
) -> dict[str, torch.Tensor]:
    inputs = {"input_ids": torch.tensor([token_ids], device=device)}
    if _takes_types(model.__class__):
        inputs["token_type_ids"] = torch.tensor([types or [0] * len(token_ids)], device=device)
    return inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}


@dataclass
class PackedEncoder:
    """A `Model`."""

    model: Any
    embedding: Embedding
    lm_head: LmHead

    def forward(self, x: torch.Tensor, batch: Batch[DeviceAdapter], pool: Pool) -> torch.Tensor:
        runs, first = batch.runs, first_position(self.model)
        token_ids = [token for run in runs for token in run.token_ids]
        types = [own for run in runs for own in run.token_types or [0] * len(run.token_ids)]
        inputs = encoder_inputs(self.model, token_ids, types, x.device)
        positions = torch.cat([_positions(run.token_ids, first) for run in runs])[None].to(x.device)
        rows = Rows(self.lm_head.kernels, pool, features_of(batch.groups), batch.lora)
        token = current_pass.set(_Pass(x, rows, batch))
        try:
            return self.model(**inputs, position_ids=positions).last_hidden_state[0]
        finally:
            current_pass.reset(token)

    def can_capture(self, features: Feature) -> bool:
        return False


class _Pass(PackedPass):
    def __init__(self, x: torch.Tensor, rows: Rows, batch: Batch[DeviceAdapter]) -> None:
        super().__init__(x, rows)
        self._lengths = [len(run.token_ids) for run in batch.runs]
        self._edited = [(own, rows) for own, rows in batch.groups.items() if own.parameters]

    def mask(self, mask_function: Callable[..., torch.Tensor], window: int | None) -> Any:
        return _Masks(mask_function, self.embeddings.device)

    def attend(self, qkv: Sequence[torch.Tensor], mask: Any, arguments: dict[str, Any]) -> Any:
        scale = arguments.pop("scaling", None)
        unknown = [key for key in arguments.keys() - _INERT if arguments[key] is not None]
        if unknown or not isinstance(mask, _Masks):
            raise NotPackableError(f"its attention takes {unknown or 'a mask of its own'}")
        is_grouped = qkv[0].shape[1] != qkv[1].shape[1]
        results = [
            functional.scaled_dot_product_attention(
                q, k, v, mask.of(q.shape[2]), scale=scale, enable_gqa=is_grouped
            ).transpose(1, 2)
            for q, k, v in zip(*(x.split(self._lengths, 2) for x in qkv), strict=True)
        ]
        return torch.cat(results, 1)

    def call_module(self, name: str, call: EditedCall) -> Any:
        result = call({})
        for adapter, rows in self._edited:
            if edits := adapter.parameters.get(name):
                shape = result.shape
                axis = 2 if len(shape) == 4 and shape[1] != len(self.embeddings) else 1
                index = torch.tensor(rows, device=result.device)
                result = result.index_copy(axis, index, call(edits).index_select(axis, index))
        return result


class _Masks:
    """One kind of layer's, by the length of a text. None if every token sees every other."""

    def __init__(self, rule: Callable[..., torch.Tensor], device: torch.device) -> None:
        @cache
        def of(length: int) -> torch.Tensor | None:
            zero, places = torch.tensor(0), torch.arange(length)
            seen = rule(zero, zero, places[:, None], places).expand(length, length)
            return None if seen.all() else seen.to(device)

        self.of = of


_INERT = {*INERT_ARGUMENTS, "deterministic"}


@cache
def _takes_types(kind: Any) -> bool:
    return "token_type_ids" in inspect.signature(kind.forward).parameters


def _positions(token_ids: Sequence[int], first: int) -> torch.Tensor:
    if not first:
        return torch.arange(len(token_ids))
    counts = torch.tensor(token_ids) != first - 1
    return counts.cumsum(0) * counts + first - 1
