"""Turns a transformers model on the meta device into one that runs, from tensors that we choose."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch

from loraplex.runtime.errors import InvalidArgumentError


def placeholder(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """It has the shape, and takes no memory."""
    return torch.zeros((), dtype=dtype if like.is_floating_point() else like.dtype).expand(
        like.shape
    )


def load_state(skeleton: Any, state: Mapping[str, torch.Tensor], dtype: torch.dtype) -> Any:
    """transformers ties the weights, and works out the buffers that no checkpoint holds."""
    model, report = type(skeleton).from_pretrained(
        None,
        config=deepcopy(skeleton.config),
        state_dict=state,
        dtype=dtype,
        attn_implementation=skeleton.config._attn_implementation,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise InvalidArgumentError(
            f"the model's weights lack {len(missing)} tensors, such as {missing[0]}. "
            "Check that config.json and the weights are of one model"
        )
    return model.eval().requires_grad_(False)
