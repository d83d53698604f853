"""What a multimodal model's code needs to know of a step's pictures, besides their embeddings."""

from collections.abc import Sequence
from typing import Any

import torch

from loraplex.models.vision import Vision


def deep_features(given: Sequence[tuple[int, torch.Tensor]], x: torch.Tensor) -> dict[str, Any]:
    """Qwen3-VL's language model adds more of the tower's features in its first layers.

    Those follow the embeddings in each given row. `x` has the embeddings of all the tokens.
    """
    if not given or given[0][1].shape[1] == x.shape[1]:
        return {}
    mask = torch.zeros(1, len(x), dtype=torch.bool)
    for first, rows in given:
        mask[0, first : first + len(rows)] = True
    _, *features = torch.cat([rows for _, rows in given]).to(x).split(x.shape[1], 1)
    return {"visual_pos_masks": mask.to(x.device), "deepstack_visual_embeds": features}


def token_types(
    vision: Vision | None, pictures: Sequence[range], span: range, device: torch.device
) -> dict[str, torch.Tensor]:
    """Marks the pictures whose tokens see each other, for a pass over those positions."""
    if not vision or not any(own.stop > span.start and own.start < span.stop for own in pictures):
        return {}
    types = torch.zeros(1, span.stop, dtype=torch.int64)  # of the cached tokens too
    for own in pictures:
        types[0, own.start : own.stop] = 1
    return {vision.types_argument: types.to(device)}
