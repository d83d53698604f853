"""Who holds which pages of the pool: sequences, the prefix cache, and resident adapters."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loraplex.scheduling.kv_layout import NO_PAGE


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


@dataclass
class _Shared:
    """A full page of KV, which any sequence with the same prefix may read."""

    key: bytes | None  # none once it is withdrawn
    users: int = 1


class PageTable:
    """An adapter or a full page of KV that nobody uses stays until room is wanted, oldest first.

    A pinned adapter gives way only as a last resort, to a sequence that could otherwise never run.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        # A stack, so that few pages are ever touched while the load is light.
        self._free = list(reversed(range(num_pages)))
        self._resident: dict[str, _Resident] = {}
        # Both are indexed by whether the adapters are pinned. Idle things are kept in order of
        # their last use, with its time by this clock.
        self._idle: list[OrderedDict[str, int]] = [OrderedDict(), OrderedDict()]
        self._idle_pages = [0, 0]
        self._evicted: list[str] = []
        self.num_evictions = 0
        self._clock = itertools.count()
        self._by_key: dict[bytes, int] = {}
        self._shared: dict[int, _Shared] = {}  # by page
        self._idle_kv: OrderedDict[int, int] = OrderedDict()

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cached_pages(self) -> int:
        """Of KV that no sequence uses."""
        return len(self._idle_kv)

    @property
    def num_adapter_pages(self) -> int:
        return sum(len(resident.pages) for resident in list(self._resident.values()))

    @property
    def num_adapters(self) -> int:
        return len(self._resident)

    @property
    def num_in_use(self) -> int:
        """Pages that a newcomer could not have."""
        return self.num_pages - len(self._free) - len(self._idle_kv) - self._idle_pages[False]

    def is_resident(self, digest: str) -> bool:
        return digest in self._resident

    def has_room(
        self,
        num_pages: int,
        adapters: Sequence[AdapterNeed] = (),
        found: Iterable[int] = (),
        *,
        last_resort: bool = False,
    ) -> bool:
        """Whether `take(num_pages)` can follow `share(found)` and `hold(adapters)`."""
        room = len(self._free) + self._idle_pages[False] + last_resort * self._idle_pages[True]
        room += len(self._idle_kv) - sum(page in self._idle_kv for page in found)
        for need in adapters:
            counted_as_room = need.digest in self._idle[False] or (
                last_resort and need.digest in self._idle[True]
            )
            if counted_as_room or need.digest not in self._resident:
                room -= need.num_pages
        return num_pages <= room

    def take(self, num_pages: int) -> list[int]:
        while len(self._free) < num_pages:
            oldest_adapter = next(iter(self._idle[False].values()), math.inf)
            if next(iter(self._idle_kv.values()), math.inf) < oldest_adapter:
                page, _ = self._idle_kv.popitem(last=False)
                self.withdraw([page])
                del self._shared[page]
                self._free.append(page)
            else:
                self.discard(next(iter(self._idle[False] or self._idle[True])))
        return [self._free.pop() for _ in range(num_pages)]

    def give_back(self, pages: Sequence[int]) -> None:
        # Last first, since a page is of no use without those before it.
        for page in reversed(pages):
            if (shared := self._shared.get(page)) is None:
                self._free.append(page)
                continue
            shared.users -= 1
            if not shared.users:
                self._idle_kv[page] = next(self._clock)

    def publish(self, page: int, key: bytes) -> None:
        """Offers a page that a sequence has filled, unless an equal one is on offer."""
        if self._by_key.setdefault(key, page) == page:
            self._shared[page] = _Shared(key)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Each key's page, or NO_PAGE if none is on offer."""
        return [self._by_key.get(key, NO_PAGE) for key in keys]

    def share(self, pages: Iterable[int]) -> None:
        """Keeps pages that were found until they are given back."""
        for page in pages:
            self._shared[page].users += 1
            self._idle_kv.pop(page, None)

    def withdraw(self, pages: Iterable[int]) -> None:
        """For pages whose content cannot be trusted. No later sequence will find them."""
        for page in pages:
            if (shared := self._shared.get(page)) and shared.key is not None:
                del self._by_key[shared.key]
                shared.key = None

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
                self._idle[resident.pinned][need.digest] = next(self._clock)
                self._idle_pages[resident.pinned] += len(resident.pages)

    def discard(self, digest: str) -> None:
        """Evicts that adapter, if it is resident and idle."""
        if self._wake(digest):
            self.give_back(self._resident.pop(digest).pages)
            self._evicted.append(digest)
            self.num_evictions += 1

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
