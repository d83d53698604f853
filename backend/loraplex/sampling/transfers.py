"""Moves the sampler's small inputs and results, so that the host waits for a device only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch


def upload(values: npt.ArrayLike, like: torch.Tensor, dtype: type = np.int64) -> torch.Tensor:
    """To the device of `like`. A blocking copy would first wait for all the work queued there."""
    return torch.from_numpy(np.asarray(values, dtype)).to(like.device, non_blocking=True)


def download(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """Each as nested lists, in one copy."""
    if tensors and not tensors[0].is_cpu:
        whole = torch.cat([tensor.flatten().double() for tensor in tensors]).cpu()
        parts = zip(whole.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
        tensors = [part.view(tensor.shape).to(tensor.dtype) for part, tensor in parts]
    return [tensor.tolist() for tensor in tensors]
