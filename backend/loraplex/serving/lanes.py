"""Separate workers for each kind of slow work before the engine, so quick work never waits."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from loraplex.inputs.workers import FairWorkers
from loraplex.registry.names import first_name
from loraplex.runtime.errors import UnavailableError

# Checking a request of this size takes up to a few milliseconds.
_LARGE_BYTES = 16 * 2**10


def is_large(tensors: Mapping[str, np.ndarray], parameters: str) -> bool:
    sizes = (sum(map(len, t.flat)) if t.dtype == object else t.nbytes for t in tensors.values())
    return len(parameters) + sum(sizes) > _LARGE_BYTES


class Lanes:
    """Tenants take turns within each lane. One with too much waiting there is refused."""

    def __init__(self, threads: int, max_queue: int) -> None:
        self._max_queue = max_queue
        few = max(1, threads // 4)  # since each takes a core from the engine
        self._reading = FairWorkers("reading", 2, 1)
        self._slow = FairWorkers("slow-control", 2 + few, few)
        # Many, because each may wait for its adapter to be read.
        self._text = FairWorkers("text-control", 64, 1 + few)
        self._quick = FairWorkers("control", 8, 2)

    def read(self, tenant: str, work: Callable[[], None]) -> None:
        """For parsing and checking a large request."""
        self._submit(self._reading, tenant, work)

    def answer(self, control: Mapping[str, Any], work: Callable[[], None], *, large: bool) -> None:
        """The control's fields are not checked yet."""
        op, adapter = control.get("op"), first_name(str(control.get("adapter_id") or ""))
        if op == "check":
            self._submit(self._slow, (op,), work)
        elif op in ("tokenize", "detokenize"):
            tenant = f"/{control['tenant']}" if control.get("tenant") else adapter
            self._submit(self._slow if large else self._text, tenant, work)
        else:  # a listing of many folders must not hold up the look-up of one
            question = (op == "info", adapter, str(control.get("adapter_patterns")))
            self._submit(self._quick, question, work)

    def close(self) -> None:
        for workers in (self._reading, self._slow, self._text, self._quick):
            workers.close()

    def _submit(self, workers: FairWorkers, tenant: Hashable, work: Callable[[], None]) -> None:
        # A low max_queue is meant for the engine's queue, and should refuse no burst of look-ups.
        if workers.num_waiting(tenant) >= (limit := max(self._max_queue, 2048)):
            raise UnavailableError(
                f"the queue is full: {limit} requests like this one are waiting. Try later",
                reason="queue_full",
            )
        workers.submit(tenant, work)
