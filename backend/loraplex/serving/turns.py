"""Sends work to the instance that has the least of it."""

import time

from loraplex.board import Board, Card, Order

_POLL_SECONDS, _LOOK_SECONDS = 0.002, 1.0


class Turns:
    """Triton gives arrivals to any instance whose `execute` has returned, whatever its load."""

    def __init__(self, card: Card, num_instances: int) -> None:
        self._card, self._count = card, num_instances
        self._board = Board(card.path.parent)
        self._siblings: list[Card] = []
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
