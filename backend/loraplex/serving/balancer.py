"""Sends work to the instance that has the least of it."""

import time
from contextlib import suppress

from loraplex.engine import Request
from loraplex.runtime.status import InstanceStatus, Order, StatusDirectory
from loraplex.sampling.params import DEFAULT_MAX_TOKENS

_POLL_SECONDS, _LOOK_SECONDS = 0.002, 1.0
_DEFAULTS = {"n": 1, "max_tokens": DEFAULT_MAX_TOKENS}


def work_of(request: Request) -> int:
    """A guess, from keys that are not checked yet. Few answers run to a very high limit."""
    with suppress(TypeError, ValueError, OverflowError):
        n, tokens = (int(request.sampling.get(key) or x) for key, x in _DEFAULTS.items())
        return max(1, min(n, 128)) * max(1, min(tokens, 1024))
    return 1


class InstanceBalancer:
    """Triton gives arrivals to any instance whose `execute` has returned, whatever its load."""

    def __init__(self, status: InstanceStatus, num_instances: int) -> None:
        self._status, self._count = status, num_instances
        self._directory = StatusDirectory(status.path.parent)
        self._siblings: list[InstanceStatus] = []
        self._looked = -_LOOK_SECONDS

    def wait(self) -> None:
        """Blocks until no sibling that can take work has less. The least loaded never waits."""
        while self._count > 1 and self._status.order == Order.SERVE and self._has_lighter_sibling():
            time.sleep(_POLL_SECONDS)

    def _has_lighter_sibling(self) -> bool:
        own = self._status
        if time.monotonic() - self._looked > _LOOK_SECONDS:
            siblings = [
                other
                for other in self._directory.statuses()
                if (other.model, other.generation) == (own.model, own.generation)
            ]
            # Older ones are left over from an earlier load, and get no work.
            self._siblings, self._looked = siblings[-self._count :], time.monotonic()
        return any(
            status.load < own.load and status.has_loaded and not status.is_hung and not status.order
            for status in self._siblings
        )
