"""Worker threads that tenants take turns at, so that one's slow requests hold up no other's."""

import contextlib
import threading
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from loraplex.ranks.resources import worker_pool


class FairWorkers:
    """Safe to call from any thread. No tenant gets the `spare` threads, which wait for others."""

    def __init__(self, name: str, size: int, spare: int = 1) -> None:
        self._pool, self._size, self._most = worker_pool(name, size), size, size - spare
        self._lock = threading.Lock()
        self._queues: dict[str, deque[Callable[[], None]]] = {}  # the next to be served first
        self._busy = Counter[str]()

    def submit(self, tenant: str, work: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            self._queues.setdefault(tenant, deque()).append(partial(work, *arguments))
            self._dispatch()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _dispatch(self) -> None:
        while self._busy.total() < self._size:
            tenant = next((name for name in self._queues if self._busy[name] < self._most), None)
            if tenant is None:
                return
            queue = self._queues.pop(tenant)
            self._busy[tenant] += 1
            with contextlib.suppress(RuntimeError):  # closed meanwhile
                self._pool.submit(self._run, tenant, queue.popleft())
            if queue:
                self._queues[tenant] = queue

    def _run(self, tenant: str, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            with self._lock:
                self._busy -= Counter([tenant])
                self._dispatch()
