"""A small file of shared memory for each instance, which its siblings and `serve` can see.

Triton has no channel between instances, and no request can be sent to a particular one.
"""

import contextlib
import enum
import mmap
import os
import tempfile
import time
from pathlib import Path

_PREFIX = "loraplex-board-"
_DUE, _OPEN, _WORK, _ORDER, _FULL, _SIZE = 0, 1, 2, 3, 4, 40


class Order(enum.IntEnum):
    """From `serve` to an instance."""

    SERVE = 0
    RETIRE = 1  # Triton has replaced or unloaded it: exit when idle
    DRAIN = 2  # take no more requests
    ABORT = 3  # fail those that are open


class InstanceStatus:
    """One instance's. Each value is written by one process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        model, self.generation, started, pid = path.name.rsplit("@", 3)
        self.model, self.started, self.pid = model, int(started), int(pid)
        with path.open("r+b") as file:
            self._values = memoryview(mmap.mmap(file.fileno(), _SIZE)).cast("q")

    @classmethod
    def create(cls, model: str, generation: str) -> "InstanceStatus":
        """Instances of a model that were loaded together have the same `generation`."""
        folder = Path(tempfile.gettempdir(), f"{_PREFIX}{os.getppid()}")
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():  # then this instance does without its siblings
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        path = folder / f"{model}@{generation}@{time.monotonic_ns()}@{os.getpid()}"
        path.write_bytes(bytes(_SIZE))
        return cls(path)

    def count(self, requests: int, work: int) -> None:
        self._values[_OPEN] += requests
        self._values[_WORK] += work

    @property
    def num_open(self) -> int:
        return self._values[_OPEN]

    @property
    def load(self) -> tuple[int, int]:
        """Whether its queue is full, and the tokens that its open requests have asked for."""
        return self._values[_FULL], self._values[_WORK]

    def note_full(self, is_full: bool) -> None:
        self._values[_FULL] = is_full

    @property
    def order(self) -> Order:
        return Order(self._values[_ORDER])

    @order.setter
    def order(self, order: Order) -> None:
        self._values[_ORDER] = order

    def promise(self, seconds: float) -> None:
        """Its engine will be back to promise again within that time."""
        self._values[_DUE] = time.monotonic_ns() + int(seconds * 1e9)

    @property
    def has_begun(self) -> bool:
        return self._values[_DUE] > 0

    @property
    def is_overdue(self) -> bool:
        return 0 < self._values[_DUE] < time.monotonic_ns()

    def remove(self) -> None:
        self._values[_DUE] = 0
        with contextlib.suppress(OSError):
            self.path.unlink()
            self.path.parent.rmdir()


class StatusDirectory:
    """The cards in a folder, or in the boards below a temporary folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pattern = "*" if folder.name.startswith(_PREFIX) else f"{_PREFIX}*/*"
        self._cards: dict[Path, InstanceStatus] = {}

    def cards(self) -> list[InstanceStatus]:
        """Oldest first."""
        found = {}
        with contextlib.suppress(OSError):
            for path in self._folder.glob(self._pattern):
                with contextlib.suppress(OSError, ValueError):  # being made or removed
                    found[path] = self._cards.get(path) or InstanceStatus(path)
        self._cards = found
        return sorted(found.values(), key=lambda card: card.started)
