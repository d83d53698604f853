"""Host memory for what the CPU kernels stream through."""

import contextlib
import mmap

import numpy as np
import torch

_HUGE_PAGE_BYTES = 2 * 2**20
_ARENA_BYTES = 64 * 2**20


def reserve(num_bytes: int) -> torch.Tensor:
    """Zeros that take no memory until they are touched, and then come in huge pages if they can.

    With 4 KiB pages a step misses the TLB tens of thousands of times.
    """
    if num_bytes < _HUGE_PAGE_BYTES:  # a process may have only so many mappings
        return torch.from_numpy(np.zeros(num_bytes, np.uint8))
    memory = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Arena:
    """Packs long-lived tensors end to end, since one matrix is often smaller than a huge page."""

    def __init__(self) -> None:
        self._room = torch.empty(0, dtype=torch.uint8)

    def take(self, num_bytes: int) -> torch.Tensor:
        if num_bytes > len(self._room):
            self._room = reserve(max(num_bytes, _ARENA_BYTES))
        taken, self._room = self._room[:num_bytes], self._room[-(-num_bytes // 64) * 64 :]
        return taken

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.take(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)


def for_upload(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from memory that is not pinned may wait for all the work queued on the GPU."""
    return host.pin_memory() if device.type == "cuda" else host
