"""Cuts an adapter's changes down to one rank's part, laid out for its back end."""

import torch

from loraplex.adapters.peft.keys import finite, not_finite
from loraplex.adapters.peft.layers import LayerChanges
from loraplex.adapters.peft.vocabulary import VocabularyChanges
from loraplex.kernels.interface import Kernels
from loraplex.kernels.tiling import NotFiniteError, tile_adapter
from loraplex.layers.adaptation import Adaptation, EmbeddingDelta, TableEdit
from loraplex.layers.modules import Module
from loraplex.layers.sharding import Shard
from loraplex.models.spec import ModelSpec


def cut_adaptation(
    model: ModelSpec,
    shard: Shard,
    layers: LayerChanges,
    vocabulary: VocabularyChanges,
    kernels: Kernels,
) -> Adaptation:
    """The result shares no memory with the adapter's file."""
    modules, columns = model.targets, shard.span(model.hidden_size)
    deltas = {t: shard.cut_lora(modules[t], lora) for t, lora in layers.deltas.items()}
    affines = {t: shard.cut_affine(modules[t], both) for t, both in layers.affines.items()}
    page = model.page_shape(shard, kernels.kv_dtype)
    try:
        tiled = tile_adapter(deltas, len(modules), page, affines)
    except NotFiniteError as error:
        raise not_finite(modules[error.target]) from None

    packed: dict[int, torch.Tensor] = {}  # so that a tied pair is stored once

    def cut(edit: TableEdit | None, module: Module) -> TableEdit | None:
        def own(tensor: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            copy = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
            return finite(copy, module)

        if edit is None:
            return None
        if edit.weight is not None and id(edit.weight) not in packed:
            packed[id(edit.weight)] = finite(kernels.pack(edit.weight[:, columns]), module)
        rows = None if edit.rows is None else own(edit.rows[:, columns], kernels.dtype)
        deltas = tuple(
            EmbeddingDelta(
                own(a, a.dtype),
                own(b[:, columns]),
                scale,
                None if gain is None else own(gain[columns]),
            )
            for a, b, scale, gain in edit.deltas
        )
        bias = None if edit.bias is None else own(edit.bias * (shard.rank == 0), kernels.dtype)
        return TableEdit(packed.get(id(edit.weight)), edit.token_ids, rows, deltas, edit.gain, bias)

    edits = cut(vocabulary.embedding, model.embedding), cut(vocabulary.head, model.head)
    return Adaptation(tiled, layers.features, vocabulary.size, *edits)
