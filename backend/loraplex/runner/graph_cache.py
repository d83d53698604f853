"""Keeps the captured graphs that were used most lately, within a number of bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch


class Captured(NamedTuple):
    graph: Any
    output: torch.Tensor
    num_bytes: int


class GraphCache:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._num_bytes = capacity, 0
        self._graphs: OrderedDict[Hashable, Captured] = OrderedDict()

    def __len__(self) -> int:
        return len(self._graphs)

    def get(self, shape: Hashable) -> Captured | None:
        if shape in self._graphs:
            self._graphs.move_to_end(shape)
        return self._graphs.get(shape)

    def put(self, shape: Hashable, captured: Captured) -> None:
        """The newest always stays, because the graphs' shared memory ends with the last of them."""
        self._graphs[shape] = captured
        self._num_bytes += captured.num_bytes
        while self._num_bytes > self._capacity and len(self._graphs) > 1:
            self._evict()

    def clear(self) -> None:
        while self._graphs:
            self._evict()

    def _evict(self) -> None:
        _, oldest = self._graphs.popitem(last=False)
        self._num_bytes -= oldest.num_bytes
        oldest.graph.reset()
