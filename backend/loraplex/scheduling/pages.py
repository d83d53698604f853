"""Who holds which pages of the pool: sequences for their KV, and resident adapters."""

from dataclasses import dataclass
from typing import NamedTuple


class AdapterNeed(NamedTuple):
    """All that scheduling knows of an adapter."""

    digest: str
    num_pages: int


@dataclass
class _Resident:
    pages: tuple[int, ...]
    users: int = 0


class PageTable:
    """An adapter that nobody uses stays resident until its pages are wanted, oldest first."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        # A stack, so that few pages are ever touched while the load is light.
        self._free = list(reversed(range(num_pages)))
        self._resident: dict[str, _Resident] = {}
        self._idle: dict[str, None] = {}  # in order of last use
        self._idle_pages = 0
        self._evicted: list[str] = []

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_adapter_pages(self) -> int:
        return sum(len(resident.pages) for resident in list(self._resident.values()))

    def has_room(self, num_pages: int, adapter: AdapterNeed | None = None) -> bool:
        """Whether `take(num_pages)` can follow `hold(adapter)`."""
        if adapter and (adapter.digest in self._idle or adapter.digest not in self._resident):
            num_pages += adapter.num_pages
        return num_pages <= len(self._free) + self._idle_pages

    def take(self, num_pages: int) -> list[int]:
        while len(self._free) < num_pages:
            digest = next(iter(self._idle))
            self._wake(digest)
            self.give_back(self._resident.pop(digest).pages)
            self._evicted.append(digest)
        return [self._free.pop() for _ in range(num_pages)]

    def give_back(self, pages: list[int] | tuple[int, ...]) -> None:
        self._free += reversed(pages)

    def hold(self, adapter: AdapterNeed) -> tuple[int, ...]:
        """The adapter's pages, which stay its own until each hold is released."""
        if adapter.digest in self._idle:
            self._wake(adapter.digest)
        elif adapter.digest not in self._resident:
            self._resident[adapter.digest] = _Resident(tuple(self.take(adapter.num_pages)))
        resident = self._resident[adapter.digest]
        resident.users += 1
        return resident.pages

    def release(self, adapter: AdapterNeed) -> None:
        resident = self._resident[adapter.digest]
        resident.users -= 1
        if resident.users == 0:
            self._idle[adapter.digest] = None
            self._idle_pages += len(resident.pages)

    def pop_evicted(self) -> tuple[str, ...]:
        """The adapters that lost their pages since the last call."""
        evicted, self._evicted = tuple(self._evicted), []
        return evicted

    def _wake(self, digest: str) -> None:
        del self._idle[digest]
        self._idle_pages -= len(self._resident[digest].pages)
