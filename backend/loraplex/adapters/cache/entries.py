"""What is known of one state of an adapter's folder, and reading it."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from loraplex.adapters.peft.files import SETTLE_SECONDS, Stamp
from loraplex.adapters.peft.reader import Adapter, AdapterReader, UnsupportedError
from loraplex.runtime.errors import InvalidArgumentError

log = logging.getLogger(__name__)

_ATTEMPTS = 3


@dataclass(eq=False)
class CacheEntry:
    """It outlives its `adapter`, which eviction takes away."""

    folder: Path
    stamp: Stamp
    num_bytes: int  # counted against the host cache. A guess until it is read
    trusted: bool = False  # if not, it is read again: its files were fresh, or the read failed
    doubted: float = 0.0  # when its folder was first seen changing
    stand_in: Adapter | None = None  # the version before, to serve if this one is broken
    loading: bool = True
    adapter: Adapter | None = None
    digest: str | None = None
    fault: str | None = None  # why its files cannot be served
    users: int = 0
    heat: float = -math.inf  # log2 of its uses, where each counts for more than those before it
    pooled_bytes: int = 0  # of the adapter's, which lie in the pool
    uncounted: int = 0  # those, while it is idle. A user may need them back at any time
    waiters: list[Callable[[], None]] = field(default_factory=list)

    def serves(self, stamp: Stamp) -> bool:
        """Whether a request that finds the folder like that gets this version."""
        if not self.loading and self.adapter is None and self.fault is None:
            return False  # evicted
        if stamp == self.stamp:
            return self.trusted or self.loading or (bool(self.adapter) and not stamp.is_settled())
        if self.adapter is None or stamp.is_settled():
            return False
        # A copy may be going on. Files that never come to rest are read all the same.
        self.doubted = self.doubted or time.monotonic()
        return time.monotonic() - self.doubted < SETTLE_SECONDS

    def read(self, reader: AdapterReader) -> Adapter | None:
        """Sets `fault` if the files cannot be served, and returns what to serve."""
        for _ in range(_ATTEMPTS):
            self.stamp = _stamp_at_rest(self.folder)
            self.trusted, self.fault = self.stamp.is_settled(), None
            adapter = self._attempt(reader)
            if Stamp.of(self.folder) == self.stamp:
                break
        else:
            self.fault, self.trusted = "its files keep changing. Try again", False
            adapter = self.stand_in
        if adapter is not None and self.fault:
            log.warning("%s stays at its earlier version: %s", self.folder, self.fault)
        elif adapter is not None and adapter.digest != self.digest:
            for warning in adapter.warnings:
                log.warning("the adapter in %s: %s", self.folder, warning)
        return adapter

    def _attempt(self, reader: AdapterReader) -> Adapter | None:
        try:
            return reader.read(self.folder, self.stamp)
        except UnsupportedError as error:
            self.fault = str(error)
            return None
        except InvalidArgumentError as error:
            self.fault = str(error)
        except OSError as error:
            name = Path(error.filename or "a file").name
            self.fault, self.trusted = f"cannot read {name}: {error.strerror}", False
        except Exception as error:
            log.exception("reading the adapter in %s failed", self.folder)
            self.fault, self.trusted = f"{type(error).__name__}: {error}", False
        return self.stand_in


def _stamp_at_rest(folder: Path) -> Stamp:
    """Gives an overwrite that has reached only some of the files a moment to reach the rest."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while (stamp := Stamp.of(folder)).is_partly_fresh() and time.monotonic() < deadline:
        time.sleep(0.02)
    return stamp
