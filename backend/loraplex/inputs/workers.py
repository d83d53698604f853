"""Worker threads that tenants take turns at, so that one's slow requests hold up no other's."""

import contextlib
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from loraplex.inputs.stages import called_back
from loraplex.runtime.threads import worker_pool


class FairWorkers:
    """Safe to call from any thread. One tenant gets at most `most` of the threads at a time."""

    def __init__(self, name: str, size: int, most: int) -> None:
        self._pool, self._size, self._most = worker_pool(name, size), size, most
        self._lock = threading.Lock()
        # The next to be served is first.
        self._queues: OrderedDict[Hashable, deque[Callable[[], None]]] = OrderedDict()
        self._busy = Counter[Hashable]()

    def submit(self, tenant: Hashable, work: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            self._queues.setdefault(tenant, deque()).append(partial(work, *arguments))
            self._dispatch()

    async def enter(self, tenant: Hashable) -> None:
        """Moves the awaiting function to one of the threads. See `run_stages`."""
        await called_back(partial(self.submit, tenant))

    def num_waiting(self, tenant: Hashable) -> int:
        return len(self._queues.get(tenant, ()))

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

    def _run(self, tenant: Hashable, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            with self._lock:
                self._busy -= Counter([tenant])
                self._dispatch()
