"""Encoded pictures, kept by recency within a bound."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import torch


class Encoded(NamedTuple):
    token_ids: list[int]  # that stand for the picture: its placeholders, and any marks around them
    # [placeholders, hidden] in host memory. If it is wider, later layers add the rest.
    rows: torch.Tensor
    coordinates: torch.Tensor | None = None  # [tokens, AXES], if the picture began the prompt


class ImageCache:
    """Safe to call from any thread."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.num_bytes = 0
        self._entries: OrderedDict[Hashable, Encoded] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Encoded | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Hashable, encoded: Encoded) -> None:
        with self._lock:
            if key in self._entries or encoded.rows.nbytes > self.capacity:
                return
            while self.num_bytes + encoded.rows.nbytes > self.capacity:
                self.num_bytes -= self._entries.popitem(last=False)[1].rows.nbytes
            self._entries[key] = encoded
            self.num_bytes += encoded.rows.nbytes
