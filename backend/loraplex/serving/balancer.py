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

    def __init__(self, card: InstanceStatus, num_instances: int) -> None:
        self._card, self._count = card, num_instances
        self._board = StatusDirectory(card.path.parent)
        self._siblings: list[InstanceStatus] = []
        self._looked = -_LOOK_SECONDS

    def wait(self) -> None:
        """Until no sibling that can take work has less. The least loaded never waits."""
        while self._count > 1 and self._card.order == Order.SERVE and self._is_outdone():
            time.sleep(_POLL_SECONDS)

    def _is_outdone(self) -> bool:
        own = self._card
        if time.monotonic() - self._looked > _LOOK_SECONDS:
            kin = [
                c
                for c in self._board.cards()
                if (c.model, c.generation) == (own.model, own.generation)
            ]
            # Older ones are left over from an earlier load, and get no work.
            self._siblings, self._looked = kin[-self._count :], time.monotonic()
        return any(
            card.load < own.load and card.has_begun and not card.is_overdue and not card.order
            for card in self._siblings
        )
