"""Who holds which pages of the pool: sequences for their KV, and resident adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class AdapterNeed(NamedTuple):
    """All that scheduling knows of an adapter."""

    digest: str
    num_pages: int
    pinned: bool = False


@dataclass
class _Resident:
    pages: tuple[int, ...]
    users: int = 0
    pinned: bool = False


class PageTable:
    """An adapter that nobody uses stays resident until its pages are wanted, oldest first.

    A pinned one gives way only as a last resort, to a sequence that could otherwise never run.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        # A stack, so that few pages are ever touched while the load is light.
        self._free = list(reversed(range(num_pages)))
        self._resident: dict[str, _Resident] = {}
        # Both are indexed by whether the adapters are pinned. The first is in order of last use.
        self._idle: tuple[dict[str, None], dict[str, None]] = ({}, {})
        self._idle_pages = [0, 0]
        self._evicted: list[str] = []

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_adapter_pages(self) -> int:
        return sum(len(resident.pages) for resident in list(self._resident.values()))

    def has_room(
        self, num_pages: int, adapters: Sequence[AdapterNeed] = (), *, last_resort: bool = False
    ) -> bool:
        """Whether `take(num_pages)` can follow `hold(adapters)`."""
        room = len(self._free) + self._idle_pages[False] + last_resort * self._idle_pages[True]
        for need in adapters:
            counted_as_room = need.digest in self._idle[False] or (
                last_resort and need.digest in self._idle[True]
            )
            if counted_as_room or need.digest not in self._resident:
                room -= need.num_pages
        return num_pages <= room

    def take(self, num_pages: int) -> list[int]:
        while len(self._free) < num_pages:
            self.discard(next(iter(self._idle[False] or self._idle[True])))
        return [self._free.pop() for _ in range(num_pages)]

    def give_back(self, pages: Sequence[int]) -> None:
        self._free += reversed(pages)

    def hold(self, adapters: Sequence[AdapterNeed]) -> tuple[tuple[int, ...], ...]:
        """Each adapter's pages, which stay its own until each hold is released."""
        # Those that are resident come first, so that making room for the others spares them.
        for need in sorted(adapters, key=lambda need: need.digest not in self._resident):
            if need.digest not in self._resident:
                self._resident[need.digest] = _Resident(tuple(self.take(need.num_pages)))
            self._wake(need.digest)
            self._resident[need.digest].users += 1
            self._resident[need.digest].pinned |= need.pinned
        return tuple(self._resident[need.digest].pages for need in adapters)

    def release(self, adapters: Sequence[AdapterNeed]) -> None:
        for need in adapters:
            resident = self._resident[need.digest]
            resident.users -= 1
            if resident.users == 0:
                self._idle[resident.pinned][need.digest] = None
                self._idle_pages[resident.pinned] += len(resident.pages)

    def discard(self, digest: str) -> None:
        """Evicts that adapter, if it is resident and idle."""
        if self._wake(digest):
            self.give_back(self._resident.pop(digest).pages)
            self._evicted.append(digest)

    def pop_evicted(self) -> tuple[str, ...]:
        """The adapters that lost their pages since the last call."""
        evicted, self._evicted = tuple(self._evicted), []
        return evicted

    def _wake(self, digest: str) -> bool:
        resident = self._resident.get(digest)
        if resident is None or digest not in self._idle[resident.pinned]:
            return False
        del self._idle[resident.pinned][digest]
        self._idle_pages[resident.pinned] -= len(resident.pages)
        return True
