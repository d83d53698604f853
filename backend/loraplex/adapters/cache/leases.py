"""Requests' holds on the host cache, and the line of those that wait for room in it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from loraplex.adapters.cache.entries import CacheEntry
from loraplex.adapters.peft.files import Stamp


@dataclass(eq=False)
class Lease:
    """A request's hold on its adapters. Once granted, they stay in memory until it is released."""

    stamps: dict[Path, Stamp] = field(default_factory=dict)
    on_ready: Callable[[], None] | None = None
    entries: dict[Path, CacheEntry] = field(default_factory=dict)
    released: bool = False
    is_brief: bool = True  # if not, it may not take the last of the room
    holds: tuple[object, ...] = ()  # on files in the disk cache, until they are read


class LeaseQueue:
    """The waiting leases in order of arrival, and the granted ones that they wait for."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[Lease, None] = OrderedDict()
        self._by_folder: dict[Path, dict[Lease, None]] = {}
        self._clock = count()
        # The granted leases whose end may free room, with the time of each grant.
        self.holders: OrderedDict[Lease, int] = OrderedDict()
        self._head_since = 0

    @property
    def head(self) -> Lease | None:
        return next(iter(self._waiting), None)

    @property
    def is_head_overdue(self) -> bool:
        """Whether the room is now held only by leases that overtook the head."""
        return next(iter(self.holders.values()), 0) > self._head_since

    def push(self, lease: Lease) -> None:
        if not self._waiting:
            self._head_since = next(self._clock)
        self._waiting[lease] = None
        for folder in lease.stamps:
            self._by_folder.setdefault(folder, {})[lease] = None

    def remove(self, lease: Lease) -> None:
        if lease not in self._waiting:
            return
        if lease is self.head:
            self._head_since = next(self._clock)
        del self._waiting[lease]
        for folder in lease.stamps:
            del self._by_folder[folder][lease]
            if not self._by_folder[folder]:
                del self._by_folder[folder]

    def note_holder(self, lease: Lease) -> None:
        self.holders[lease] = next(self._clock)

    def waiting_for(self, folders: Iterable[Path]) -> list[Lease]:
        return list({lease: None for f in folders for lease in self._by_folder.get(f, ())})
