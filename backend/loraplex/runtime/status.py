"""A small file of shared memory for each model instance, which its siblings and `serve` read.

Triton has no channel between instances, and no request can be sent to a particular one. Nor does
Triton notice that an instance has died, or say why one could not load.
"""

import contextlib
import enum
import mmap
import os
import tempfile
import time
from pathlib import Path

# `serve` sets this variable. It reads and removes the status of an instance that fails to load.
SUPERVISED = "LORAPLEX_SUPERVISED"
# And this one if it has several models. Each instance then runs, and restarts, an engine process.
ENGINES_APART = "LORAPLEX_ENGINES_APART"

_PREFIX = "loraplex-status-"
# The file holds these int64 fields, and then the text of a failure.
_DEADLINE, _OPEN, _WORK, _ORDER, _FULL, _STATE, _NUM_FIELDS = range(7)
_TEXT_START, _SIZE = 8 * _NUM_FIELDS, 16384


class State(enum.IntEnum):
    """From an instance to `serve`. An instance that is unloaded removes its file."""

    LOADING = 0
    READY = 1
    LOAD_FAILED = 2
    FAILED = 3  # its engine stopped after it had been ready


class Order(enum.IntEnum):
    """From `serve` to an instance."""

    SERVE = 0
    RETIRE = 1  # Triton has replaced or unloaded it: exit when idle
    DRAIN = 2  # take no more requests
    ABORT = 3  # fail those that are open


class InstanceStatus:
    """One instance's file. Only `serve` writes the order, and only the instance writes the rest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        model, self.generation, started, pid = path.name.rsplit("@", 3)
        self.model, self.started, self.pid = model, int(started), int(pid)
        with path.open("r+b") as file:
            memory = memoryview(mmap.mmap(file.fileno(), _SIZE))
        self._values, self._text = memory[:_TEXT_START].cast("q"), memory[_TEXT_START:]

    @classmethod
    def create(cls, model: str, generation: str) -> "InstanceStatus":
        """Instances of a model that were loaded together have the same `generation`."""
        folder = Path(tempfile.gettempdir(), f"{_PREFIX}{os.getppid()}")
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():  # then this instance does without its siblings
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        return cls.create_in(folder, model, generation)

    @classmethod
    def create_in(cls, folder: Path, model: str, generation: str) -> "InstanceStatus":
        path = folder / f"{model}@{generation}@{time.monotonic_ns()}@{os.getpid()}"
        path.write_bytes(bytes(_SIZE))
        return cls(path)

    @property
    def state(self) -> State:
        return State(self._values[_STATE])

    @property
    def has_loaded(self) -> bool:
        return self.state in (State.READY, State.FAILED)

    @property
    def failure(self) -> str | None:
        if self.state not in (State.LOAD_FAILED, State.FAILED):
            return None
        return bytes(self._text).rstrip(b"\0").decode(errors="replace")

    def set_ready(self) -> None:
        self._values[_STATE] = max(self.state, State.READY)  # its first step may have failed

    def set_failed(self, state: State, reason: str) -> None:
        text = reason.encode(errors="backslashreplace")[: len(self._text)]
        self._text[: len(text)] = text
        self._values[_STATE] = state

    def add_load(self, requests: int, work: int) -> None:
        """Changes the number of open requests, and of the tokens that they have asked for."""
        self._values[_OPEN] += requests
        self._values[_WORK] += work

    @property
    def num_open(self) -> int:
        return self._values[_OPEN]

    @property
    def load(self) -> tuple[int, int]:
        """Whether its queue is full, and the tokens that its open requests have asked for."""
        return self._values[_FULL], self._values[_WORK]

    def set_full(self, is_full: bool) -> None:
        self._values[_FULL] = is_full

    @property
    def order(self) -> Order:
        return Order(self._values[_ORDER])

    @order.setter
    def order(self, order: Order) -> None:
        self._values[_ORDER] = order

    def heartbeat(self, seconds: float) -> None:
        """The instance counts as hung unless it calls this again within that time."""
        self._values[_DEADLINE] = time.monotonic_ns() + int(seconds * 1e9)

    @property
    def is_hung(self) -> bool:
        return 0 < self._values[_DEADLINE] < time.monotonic_ns()

    def remove(self) -> None:
        self._values[_DEADLINE], self._values[_STATE] = (
            0,
            State.LOADING,
        )  # for those who have it open
        with contextlib.suppress(OSError):
            self.path.unlink()
            self.path.parent.rmdir()


class StatusDirectory:
    """Finds the statuses in one server's status folder, or in the temporary folder above it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pattern = "*" if folder.name.startswith(_PREFIX) else f"{_PREFIX}*/*"
        self._open: dict[Path, InstanceStatus] = {}

    def statuses(self) -> list[InstanceStatus]:
        """Oldest first."""
        found = {}
        with contextlib.suppress(OSError):
            for path in self._folder.glob(self._pattern):
                with contextlib.suppress(OSError, ValueError):  # being made or removed
                    found[path] = self._open.get(path) or InstanceStatus(path)
        self._open = found
        return sorted(found.values(), key=lambda status: status.started)
