"""Runs pictures through the vision tower, one at a time, while the engine goes on stepping."""

import threading
import time
from collections.abc import Callable, Hashable, Mapping

import torch

from loraplex.kernels.interface import Kernels
from loraplex.multimodal.cache import Encoded, ImageCache
from loraplex.multimodal.tower import Terms, Tower
from loraplex.runtime.errors import CancelledError
from loraplex.runtime.threads import use_threads, worker_pool
from loraplex.text.processor import Pixels

_POLL_SECONDS = 0.05


class Encoder:
    """Safe to call from any thread."""

    def __init__(
        self,
        tower: Tower,
        kernels: Kernels,
        threads: int,
        capacity: int,
        engine_is_busy: Callable[[], bool],
    ) -> None:
        self.cache = ImageCache(capacity)
        self.num_encoded = 0
        self._engine_is_busy = engine_is_busy
        self._tower, self._kernels, self._threads = tower, kernels, threads
        # Made once: torch deals streams out in a circle, so a later one could be the graphs'.
        self._stream = torch.cuda.Stream(kernels.device) if kernels.device.type == "cuda" else None
        self._turn = threading.Lock()
        self._held: dict[Hashable, int] = {}  # bytes, by the request that has not ended
        self._closed = False

    def encode(
        self,
        owner: Hashable,
        pictures: Mapping[Hashable, Pixels],
        terms: Terms,
        is_wanted: Callable[[], bool],
    ) -> dict[Hashable, Encoded]:
        """Blocks, and raises CancelledError soon after it is unwanted. Call `release` afterwards.

        Requests hold their rows until they end, so it does not run further ahead of the engine
        than the size of the cache.
        """

        def check() -> None:
            if self._closed or not is_wanted():
                raise CancelledError("the request ended while its images were encoded")

        found = {}
        with self._turn:
            while sum(self._held.copy().values()) > self.cache.capacity:
                time.sleep(_POLL_SECONDS)
                check()
            for key, pixels in pictures.items():
                check()
                # The request before this one may have had the same picture.
                if (encoded := self.cache.get(key)) is None:
                    encoded = self._run(pixels, terms, check)
                    self.cache.put(key, encoded)
                    self.num_encoded += 1
                found[key] = encoded
            self._held[owner] = sum(encoded.rows.nbytes for encoded in found.values())
        if not is_wanted():  # then its release may have come already
            self.release(owner)
        return found

    def release(self, owner: Hashable) -> None:
        self._held.pop(owner, None)

    def close(self) -> None:
        self._closed = True

    def _run(self, pixels: Pixels, terms: Terms, check: Callable[[], None]) -> Encoded:
        half = max(1, self._threads // 2)

        def between_layers() -> None:
            check()
            use_threads(half if self._engine_is_busy() else self._threads)

        def run() -> Encoded:
            if self._stream is not None:
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            return self._tower.encode(pixels, terms, between_layers)

        # On a thread that then ends, and its OpenMP threads with it: while they exist, OpenMP
        # has more threads than cores, and the engine's sleep between kernels.
        with self._kernels.spare_cores(half), worker_pool("tower", 1) as thread:
            return thread.submit(run).result()
