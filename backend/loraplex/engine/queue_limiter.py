"""Bounds the waiting requests. When they are too many, the tenant with the most gives way."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any

from loraplex.inputs.request import Request, share_of
from loraplex.registry.names import first_name
from loraplex.runtime.errors import InvalidArgumentError, UnavailableError
from loraplex.scheduling.fairness import Tenant, may_displace


class QueueLimiter:
    """Safe to call from any thread."""

    def __init__(self, max_queue: int, weights: Sequence[str]) -> None:
        self._max_queue = max_queue
        pairs = (weight.rpartition("=")[::2] for weight in weights)
        self._weights = [(pattern, float(weight)) for pattern, weight in pairs]
        self._lock = threading.Lock()
        self._inside: dict[Request, Tenant] = {}
        self._by_tenant: dict[Tenant, OrderedDict[Request, None]] = {}  # oldest first
        self._shed: set[Request] = set()  # and not yet ended
        self._spared: set[Request] = set()

    def tenant_of(self, adapter_id: str, request: Request | None = None) -> Tenant:
        """A mix counts for one of its adapters, or each new weighting would get a share."""
        if request and request.tenant:
            return Tenant(share_of(request, adapter_id), request.tenant_weight)
        name = first_name(adapter_id)
        return Tenant(name, next((w for p, w in self._weights if fnmatchcase(name, p)), 1.0))

    def full_error(self) -> UnavailableError:
        return UnavailableError(
            f"the queue is full: {self._max_queue} requests are waiting (max_queue). Try later",
            reason="queue_full",
        )

    def is_full(self, running: Collection[object]) -> bool:
        return len(self._inside) - len(running) >= self._max_queue

    def enter(self, request: Request, tenant: Tenant, running: Collection[Any]) -> Request | None:
        """Returns the request that must be failed to make room, if one must."""
        with self._lock:
            if request in self._inside or request in self._shed:
                raise InvalidArgumentError("that Request object is already in the engine")
            shed = None
            if self.is_full(running):
                counts = Counter({owner: len(own) for owner, own in self._by_tenant.items()})
                counts.subtract(self._inside[r] for r in running if r in self._inside)
                heavy = max(counts, key=lambda owner: counts[owner] / owner.weight)
                own = (r for r in reversed(self._by_tenant[heavy]) if r not in running)
                shed = next((r for r in own if r not in self._spared), None)
                if shed is None or not may_displace(counts, tenant, heavy):
                    raise self.full_error()
                self._remove(shed)
                self._shed.add(shed)
            self._inside[request] = tenant
            self._by_tenant.setdefault(tenant, OrderedDict())[request] = None
            return shed

    def spare(self, request: Request) -> None:
        """It has begun its answer, so it is never shed, though it may be preempted and wait."""
        self._spared.add(request)

    def leave(self, request: Request) -> None:
        with self._lock:
            self._remove(request)
            self._shed.discard(request)
            self._spared.discard(request)

    def _remove(self, request: Request) -> None:
        if tenant := self._inside.pop(request, None):
            del self._by_tenant[tenant][request]
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]
