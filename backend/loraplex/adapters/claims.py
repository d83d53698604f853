"""Requests' holds on the host cache, and the line of those that wait for room in it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from loraplex.adapters.files import Stamp
from loraplex.adapters.versions import Version


@dataclass(eq=False)
class Claim:
    """A request's hold on its adapters. Once granted, they stay in memory until it is released."""

    stamps: dict[Path, Stamp] = field(default_factory=dict)
    on_ready: Callable[[], None] | None = None
    versions: dict[Path, Version] = field(default_factory=dict)
    released: bool = False
    is_brief: bool = True  # if not, it may not take the last of the room


class ClaimQueue:
    """The waiting claims in order of arrival, and the granted ones that they wait for."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[Claim, None] = OrderedDict()
        self._by_folder: dict[Path, dict[Claim, None]] = {}
        self._clock = count()
        # The granted claims whose end may free room, with the time of each grant.
        self.holders: OrderedDict[Claim, int] = OrderedDict()
        self._head_since = 0

    @property
    def head(self) -> Claim | None:
        return next(iter(self._waiting), None)

    @property
    def is_head_overdue(self) -> bool:
        """Whether the room is now held only by claims that overtook the head."""
        return next(iter(self.holders.values()), 0) > self._head_since

    def push(self, claim: Claim) -> None:
        if not self._waiting:
            self._head_since = next(self._clock)
        self._waiting[claim] = None
        for folder in claim.stamps:
            self._by_folder.setdefault(folder, {})[claim] = None

    def remove(self, claim: Claim) -> None:
        if claim not in self._waiting:
            return
        if claim is self.head:
            self._head_since = next(self._clock)
        del self._waiting[claim]
        for folder in claim.stamps:
            del self._by_folder[folder][claim]
            if not self._by_folder[folder]:
                del self._by_folder[folder]

    def note_holder(self, claim: Claim) -> None:
        self.holders[claim] = next(self._clock)

    def waiting_for(self, folders: Iterable[Path]) -> list[Claim]:
        return list({claim: None for f in folders for claim in self._by_folder.get(f, ())})
