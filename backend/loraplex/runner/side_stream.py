"""Copies adapters to a GPU while it computes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class SideStream:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._is_open = False

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Until `join`, nothing else may touch what is copied to."""
        # An earlier step may still be reading those pages, for their last owner.
        self._stream.wait_stream(torch.cuda.current_stream())
        self._is_open = True
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        """Makes later work on the device wait for the copies. The host does not wait."""
        if self._is_open:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._is_open = False
