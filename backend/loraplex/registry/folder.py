"""Adapters in a folder.

NAME/ holds a plain copy of the current version, so whatever reads the folder finds it there. A
marker in that copy says which version it is. One rename swaps the copy and its marker, and that
rename commits a change: the record's `pending` history counts only once the marker names it.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from loraplex.registry import staging
from loraplex.registry.files import CONFIG_FILE, SEALED
from loraplex.registry.interface import ALIASES, HISTORIES, RECORD, Change, Found, Registry
from loraplex.registry.names import Patterns, is_new_name, is_plain_path
from loraplex.registry.records import Alias, History, Id, R, Record, new_id, parse_record
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.paths import to_path, to_text

_MARKER = ".version.json"
_WILDCARD = re.compile(r"[*?\[]")


class _Marker(Record):
    change: Id
    version: int
    id: Id
    stamps: dict[str, tuple[int, int]]  # which show an edit by hand


class _Ledger(Record):
    history: History = History()
    pending: History | None = None
    change: Id | None = None  # None for a removal


class FolderRegistry(Registry):
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise InvalidArgumentError(f"the adapter folder {root} does not exist")
        self.root = self.staging = root

    def find(self, name: str, number: int | None = None) -> Found | None:
        if number is not None:
            version = self.history(name).get(number)
            return Found(self._sealed(name) / version.id, number) if version else None
        if not is_plain_path(name) or not holds_adapter(place := self.root / to_path(name)):
            return None
        if marker := self._current(name):
            return Found(self._sealed(name) / marker.id, marker.version)
        return Found(place)

    def names(self, patterns: Patterns) -> Iterator[str]:
        """Walks only where a pattern could match, so a tenant's listing costs only its own."""
        stems = []  # the text before each pattern's first wildcard
        for pattern in ["*"] if patterns is None else patterns:
            if wildcard := _WILDCARD.search(pattern):
                stems.append(pattern[: wildcard.start()])
            elif is_plain_path(pattern):
                with contextlib.suppress(InvalidArgumentError):
                    yield from [pattern] * holds_adapter(self.root / to_path(pattern))
        if stems:
            yield from _walk(str(self.root), "", tuple(stems), ())

    def history(self, name: str) -> History:
        ledger = self._read(_Ledger, HISTORIES, name, RECORD)
        if ledger is None:
            return History()
        marker, history = self._read(_Marker, "", name, _MARKER), ledger.history
        is_gone = not os.path.lexists(self.root / to_path(name))
        if ledger.pending and (marker.change == ledger.change if marker else is_gone):
            history = ledger.pending if marker or ledger.change is None else history
        current = self._current(name)
        return history.model_copy(update={"current": current and current.version})

    def commit(self, name: str, change: Change, files: Mapping[str, Path]) -> History:
        sealed, place = self._sealed(name), self.root / to_path(name)
        sealed.mkdir(parents=True, exist_ok=True)
        with (sealed.parent / ".lock").open("ab") as lock:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            self.check_place(name)
            old = self.history(name)
            try:
                new = change(old)
                for id_, folder in files.items():
                    folder.rename(sealed / id_)
                self._put_in_place(name, old, new)
                with contextlib.suppress(OSError):  # the change stands without it
                    staging.write_whole(sealed.parent / RECORD, _Ledger(history=new).dump())
                return new
            finally:
                self._drop_unused(name, old)
                with contextlib.suppress(OSError):  # an empty folder would keep a name taken
                    for parent in place.relative_to(self.root).parents[:-1]:
                        (self.root / parent).rmdir()

    def targets(self, name: str) -> dict[str, float] | None:
        alias = self._read(Alias, ALIASES, name, RECORD)
        return alias.targets if alias else None

    def set_targets(self, name: str, targets: Mapping[str, float] | None) -> None:
        path = self.root / ALIASES / to_path(name) / RECORD
        if targets is None:
            path.unlink(missing_ok=True)
        else:
            staging.write_whole(path, Alias(targets=dict(targets)).dump())

    def aliases(self) -> Iterator[str]:
        home = self.root / ALIASES
        return (to_text(path.parent.relative_to(home)) for path in home.rglob(RECORD))

    def check_place(self, name: str) -> None:
        place = self.root / (below := to_path(name))
        is_inside = any(holds_adapter(self.root / parent) for parent in below.parents[:-1])
        is_other = place.exists() and not (place / CONFIG_FILE).exists()
        has_inner = not place.is_symlink() and any(place.glob(f"*/**/{CONFIG_FILE}"))
        if is_inside or is_other or has_inner:
            raise InvalidArgumentError(f"{name!r} is inside another adapter, or holds other things")

    def _put_in_place(self, name: str, old: History, new: History) -> None:
        sealed, place = self._sealed(name), self.root / to_path(name)
        version = new.get(new.current)
        ledger = _Ledger(history=old, pending=new, change=new_id() if version else None)
        if version is None or ledger.change is None:
            staging.write_whole(sealed.parent / RECORD, ledger.dump())
            if os.path.lexists(place):
                staging.delete(staging.hide(self.root, place))
            return
        with staging.claim(self.root, name) as copy:
            staging.copy_adapter(sealed / version.id, copy)
            marker = _Marker(
                change=ledger.change, version=version.version, id=version.id, stamps=_stamps(copy)
            )
            staging.write_whole(copy / _MARKER, marker.dump())
            staging.write_whole(sealed.parent / RECORD, ledger.dump())
            staging.swap(copy, place)

    def _drop_unused(self, name: str, old: History) -> None:
        """The version that was current stays until the next change: a request may be reading it."""
        now = self.history(name)
        kept = {each.id for each in (*now.versions, old.get(old.current)) if each and now.versions}
        for folder in self._sealed(name).iterdir():
            if folder.name not in kept:
                staging.delete(folder)

    def _current(self, name: str) -> _Marker | None:
        """The folder's marker, unless the folder was edited or was copied from elsewhere."""
        marker = self._read(_Marker, "", name, _MARKER)
        if marker is None or not holds_adapter(self._sealed(name) / marker.id):
            return None
        with contextlib.suppress(OSError):
            if _stamps(self.root / to_path(name)) == marker.stamps:
                return marker
        # A swap may have come between the two reads.
        return self._current(name) if self._read(_Marker, "", name, _MARKER) != marker else None

    def _sealed(self, name: str) -> Path:
        return self.root / HISTORIES / to_path(name) / SEALED

    def _read(self, kind: type[R], home: str, name: str, file: str) -> R | None:
        path = self.root / home / to_path(name) / file
        if not is_new_name(name) or not os.path.isfile(path):  # noqa: PTH113
            return None
        try:
            return parse_record(kind, path.read_bytes(), f"{file} of {shown(name)}")
        except FileNotFoundError:
            return None


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    return {name: (s.st_size, s.st_mtime_ns) for name, s in staging.files_in(folder).items()}


def holds_adapter(folder: Path | str | None) -> bool:
    # Unlike Path.is_file, this is false for names too long for the file system.
    return folder is not None and os.path.isfile(f"{folder}/{CONFIG_FILE}")  # noqa: PTH113


def _walk(
    folder: str, prefix: str, stems: tuple[str, ...], ancestors: tuple[tuple[int, int], ...]
) -> Iterator[str]:
    """The names below `folder` that may start with one of the stems.

    Follows links, as hub caches and Kubernetes volumes need, but never in a circle.
    """
    try:
        status = os.stat(folder)  # noqa: PTH116
        if (identity := (status.st_dev, status.st_ino)) in ancestors:
            return
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except OSError:
        return
    for entry in entries:
        if entry.name == CONFIG_FILE:
            if prefix:
                yield prefix[:-1]
        # A link is tried as a folder: asking where a looped one leads would raise.
        elif entry.is_symlink() or entry.is_dir():
            below = f"{prefix}{to_text(entry.name)}/"
            if below.startswith(stems) or any(stem.startswith(below) for stem in stems):
                yield from _walk(entry.path, below, stems, (*ancestors, identity))
