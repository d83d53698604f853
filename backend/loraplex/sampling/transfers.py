"""Moves the sampler's small inputs and results, so that the host waits for a device only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from loraplex.kernels.memory import for_upload


def upload(values: npt.ArrayLike, like: torch.Tensor, dtype: type = np.int64) -> torch.Tensor:
    """To the device of `like`. A blocking copy would first wait for all the work queued there."""
    host = for_upload(torch.from_numpy(np.asarray(values, dtype)), like.device)
    return host.to(like.device, non_blocking=True)


class Download:
    """One copy of all the tensors. It is queued at once, so that it waits for no later step."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._whole: torch.Tensor | None = None
        self._arrived: torch.cuda.Event | None = None
        if tensors and not tensors[0].is_cpu:
            self._whole = torch.cat([tensor.flatten().double() for tensor in tensors])
            if self._whole.is_cuda:
                self._whole = self._whole.to("cpu", non_blocking=True)
                self._arrived = torch.cuda.current_stream().record_event()

    def wait(self) -> list[Any]:
        """Each tensor as nested lists."""
        tensors = self._tensors
        if self._arrived:
            self._arrived.synchronize()
        if self._whole is not None:
            parts = self._whole.cpu().split([tensor.numel() for tensor in tensors])
            tensors = [a.view(b.shape).to(b.dtype) for a, b in zip(parts, tensors, strict=True)]
        return [tensor.tolist() for tensor in tensors]
