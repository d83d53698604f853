"""A bounded folder of adapters that were fetched from a bucket. Several processes may share it."""

import contextlib
import fcntl
import hashlib
import os
import secrets
import shutil
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from loraplex.registry.files import SEALED
from loraplex.registry.staging import write_whole
from loraplex.runtime.errors import InvalidArgumentError, UnavailableError
from loraplex.runtime.values import format_size

SizeCheck = Callable[[str, int], None]
_PARTIAL = "partial"
_MAX_NOTES = 20_000


class Hold:
    """While this object lives, no process evicts the folder."""

    def __init__(self, folder: Path, mode: int = fcntl.LOCK_SH) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, mode)


class DiskCache:
    """A folder's name ends with its size, so counting needs no walk."""

    def __init__(self, home: Path, capacity: int) -> None:
        self.home, self.capacity = home, capacity
        self.folders, self._notes = home / SEALED, home / "notes"
        try:
            for folder in (self.folders, self._notes):
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidArgumentError(
                f"cannot make {home}: {error.strerror}. Set --disk-cache-dir"
            ) from None

    def note(self, key: str, data: bytes | None) -> None:
        """Keeps a few bytes for when the bucket is down. A failure loses only that."""
        with contextlib.suppress(OSError):
            if data is None:
                (self._notes / hashed(key)).unlink()
            elif data != self.recall(key):
                write_whole(self._notes / hashed(key), data)

    def recall(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            return (self._notes / hashed(key)).read_bytes()
        return None

    def reserve(self, size: int) -> tuple[Path, Hold]:
        """An empty folder to fill. Evicts those used least lately, unless they are held."""
        with (self.home / ".lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            sizes = {path: int(path.name.rpartition("-")[2]) for path in self.folders.glob("*-*")}
            total = size + sum(sizes.values())
            for path in sorted(sizes, key=_last_use):
                if total > self.capacity or path.name.startswith(_PARTIAL):
                    total -= sizes[path] * self._evict(path)
            if len(notes := list(self._notes.iterdir())) > _MAX_NOTES:
                for path in sorted(notes, key=_last_use)[: -_MAX_NOTES // 2]:
                    path.unlink(missing_ok=True)
            (folder := self._partial(size)).mkdir()
            return folder, Hold(folder)

    def _evict(self, folder: Path) -> bool:
        try:
            hold = Hold(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder.rename(self._partial(0)), ignore_errors=True)
        except OSError:
            return False
        del hold
        return True

    def _partial(self, size: int) -> Path:
        return self.folders / f"{_PARTIAL}{secrets.token_hex(8)}-{size}"


@dataclass(frozen=True, eq=False)
class Download:
    """One state of an adapter's files, which may not be on the disk yet."""

    cache: DiskCache
    key: str  # differs for any other content
    sizes: Mapping[str, int]
    fetch_file: Callable[[str, Path], None]

    @property
    def folder(self) -> Path:
        return self.cache.folders / f"{hashed(self.key)}-{sum(self.sizes.values())}"

    def hold(self) -> Hold | None:
        """None unless it is on the disk."""
        with contextlib.suppress(FileNotFoundError):
            hold = Hold(self.folder)
            os.utime(self.folder)  # which also fails if it was evicted before the lock
            return hold
        return None

    def fetch(self, check_size: SizeCheck = lambda name, size: None) -> Hold:
        """`check_size` gets each file's name and size before any is fetched, and may raise."""
        for name, size in self.sizes.items():
            check_size(name, size)
        if (total := sum(self.sizes.values())) > self.cache.capacity:
            raise InvalidArgumentError(
                f"its files take {format_size(total)}, which is over --disk-cache"
            )
        try:
            return self.hold() or self._fill(total)
        except OSError as error:
            raise UnavailableError(f"cannot write to the disk cache: {error.strerror}") from None

    def _fill(self, size: int) -> Hold:
        partial, hold = self.cache.reserve(size)
        try:
            for name in self.sizes:
                (partial / name).parent.mkdir(exist_ok=True)
                self.fetch_file(name, partial / name)
            try:
                partial.rename(self.folder)
            except OSError:
                if other := self.hold():  # another process fetched it meanwhile
                    return other
                raise
            return hold
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def _last_use(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0
