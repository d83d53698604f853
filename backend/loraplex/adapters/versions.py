"""What is known of one state of an adapter's folder, and reading it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from loraplex.adapters.files import Stamp
from loraplex.adapters.reader import Adapter, AdapterReader, UnsupportedError
from loraplex.errors import InvalidArgumentError

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Version:
    """It outlives its `adapter`, which eviction takes away."""

    folder: Path
    stamp: Stamp
    num_bytes: int  # counted against the host cache. A guess until it is read
    trusted: bool  # if not, it is read again: its files were still changing, or the read failed
    stand_in: Adapter | None = None  # the version before, to serve if this one is broken
    loading: bool = True
    adapter: Adapter | None = None
    digest: str | None = None
    fault: str | None = None  # why its files cannot be served
    users: int = 0
    waiters: list[Callable[[], None]] = field(default_factory=list)

    def serves(self, stamp: Stamp) -> bool:
        """Whether a request that finds the folder like that gets this version."""
        if not self.loading and self.adapter is None and self.fault is None:
            return False  # evicted
        same = stamp == self.stamp
        if stamp.is_settled():
            return same and (self.trusted or (self.loading and self.stamp.is_settled()))
        # In mid-copy a new config may lie beside old weights, and the pair would load.
        return self.adapter is not None or (same and self.loading)

    def read(self, reader: AdapterReader) -> Adapter | None:
        """Sets `fault` if the files cannot be served, and returns what to serve."""
        try:
            adapter = reader.read(self.folder, self.stamp)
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
        else:
            if Stamp.of(self.folder) == self.stamp:
                for warning in adapter.warnings if adapter.digest != self.digest else ():
                    log.warning("the adapter in %s: %s", self.folder, warning)
                return adapter
            self.fault, self.trusted = "its files changed while they were read. Try again", False
        if self.stand_in is not None:
            log.warning("%s stays at its earlier version: %s", self.folder, self.fault)
        return self.stand_in
