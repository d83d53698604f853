"""The responses that callers asked to store. They are in memory, so a restart forgets them."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from loraplex_client.errors import NotFoundError

CAPACITY, MAX_BYTES, _SECONDS = 256 * 2**20, 16 * 2**20, 24 * 3600
_OVERHEAD_BYTES = 512


class Stored(NamedTuple):
    """Both are JSON."""

    response: bytes
    messages: bytes  # the whole conversation, without its instructions

    @property
    def size(self) -> int:
        return len(self.response) + len(self.messages) + _OVERHEAD_BYTES


class ResponseStore:
    """When it is full, the owner with the most loses the response that it used least lately."""

    def __init__(
        self, capacity: int = CAPACITY, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._capacity, self._clock = capacity, clock
        self._by_owner: dict[str, OrderedDict[str, tuple[float, Stored]]] = {}
        self._sizes = Counter[str]()

    def put(self, owner: str, response_id: str, stored: Stored) -> None:
        self._by_owner.setdefault(owner, OrderedDict())[response_id] = self._clock(), stored
        self._sizes[owner] += stored.size
        while self._sizes.total() > self._capacity:
            ((heaviest, _),) = self._sizes.most_common(1)
            self.delete(heaviest, next(iter(self._by_owner[heaviest])))

    def get(self, owner: str, response_id: str) -> Stored:
        """Another owner's is as unknown as one that never was."""
        found = self._by_owner.get(owner, OrderedDict()).get(response_id)
        if found and self._clock() - found[0] < _SECONDS:
            self._by_owner[owner].move_to_end(response_id)
            return found[1]
        if found:
            self.delete(owner, response_id)
        error = NotFoundError(
            f"no response {response_id[:80]!r}. One is kept only if its request had store: true, "
            "for up to a day, and by the gateway that made it"
        )
        error.reason = "response_not_found"
        raise error

    def delete(self, owner: str, response_id: str) -> None:
        self._sizes[owner] -= self._by_owner[owner].pop(response_id)[1].size
        if not self._by_owner[owner]:
            del self._by_owner[owner], self._sizes[owner]
