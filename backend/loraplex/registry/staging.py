"""Hidden folders that are filled and then swapped into place, and cleaning up after a kill."""

import contextlib
import ctypes
import fcntl
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from loraplex.registry.files import ADAPTER_FILES
from loraplex.registry.names import is_new_name

log = logging.getLogger(__name__)

_AT_CWD, _EXCHANGE = -100, 2
# Beside an upload's folder: its lock file, and the version that it is replacing.
_LOCK, _OLD = ".lock", "-old"


def clean_up(root: Path) -> None:
    """Removes what killed gateways left. A live gateway's upload is locked, and is left alone."""
    found = (path.name.removesuffix(_LOCK).removesuffix(_OLD) for path in root.glob(".upload-*"))
    for staged in {root / name for name in found}:
        try:
            with _beside(staged, _LOCK).open("a+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                try:
                    lock.seek(0)
                    _undo(root, staged, lock.read().decode(errors="replace"))
                finally:
                    if not os.path.lexists(_beside(staged, _OLD)):
                        _beside(staged, _LOCK).unlink(missing_ok=True)
        except BlockingIOError:
            continue
        except OSError as error:
            log.warning("cannot remove the unfinished upload %s: %s", staged, error.strerror)
    for path in root.glob(".removed-*"):
        with contextlib.suppress(OSError):
            delete(path)


def _undo(root: Path, staged: Path, name: str) -> None:
    """If the gateway was killed between the two renames of `swap`, the old version goes back."""
    old, leftovers = _beside(staged, _OLD), [staged]
    if os.path.lexists(old):
        if not is_new_name(name):
            log.warning("%s may be an adapter's only copy: rename it or remove it", old)
        elif os.path.lexists(root / name):
            leftovers.append(old)
        else:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            old.rename(root / name)
    for path in leftovers:
        # Renamed first, so that a gateway whose lock we cannot see never serves half a folder.
        with contextlib.suppress(FileNotFoundError):
            delete(hide(root, path))


@contextlib.contextmanager
def claim(root: Path, name: str) -> Iterator[Path]:
    """A new hidden folder. Its lock file holds the adapter's name, and ends with the process."""
    while True:
        staged = root / f".upload-{secrets.token_hex(8)}"
        path = _beside(staged, _LOCK)
        with path.open("xb", buffering=0) as lock:
            try:
                with contextlib.suppress(OSError):  # with no locks, `clean_up` removes nothing
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if path.exists():  # or another gateway's `clean_up` got the lock first
                    lock.write(name.encode())
                    staged.mkdir()
                    yield staged
                    return
            finally:
                delete(staged)
                if not os.path.lexists(_beside(staged, _OLD)):
                    path.unlink(missing_ok=True)


def _beside(staged: Path, suffix: str) -> Path:
    return staged.with_name(staged.name + suffix)


def hide(root: Path, path: Path) -> Path:
    return path.rename(root / f".removed-{secrets.token_hex(8)}")


def swap(staged: Path, place: Path) -> None:
    """Leaves what was there, if anything, in the staged folder's place."""
    place.parent.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(place):
        staged.rename(place)
    elif ctypes.CDLL(None).renameat2(_AT_CWD, bytes(staged), _AT_CWD, bytes(place), _EXCHANGE):
        # NFS cannot exchange, so there the name is missing for an instant.
        old = place.rename(_beside(staged, _OLD))
        try:
            staged.rename(place)
        except OSError:
            old.rename(place)
            raise
        old.rename(staged)


def delete(path: Path) -> None:
    if path.is_symlink():  # the operator's, whose target is not ours
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def files_in(folder: Path) -> dict[str, os.stat_result]:
    """Those that belong to an adapter."""
    present, found = set(os.listdir(folder)), {}  # noqa: PTH208
    for name in (name for name in ADAPTER_FILES if name.partition("/")[0] in present):
        if (folder / name).is_file():
            found[name] = (folder / name).stat()
    return found


def copy_adapter(source: Path, folder: Path) -> None:
    for name in files_in(source):
        (folder / name).parent.mkdir(exist_ok=True)
        with shutil.copyfile(source / name, folder / name).open("rb") as file:
            os.fsync(file.fileno())


def write_whole(path: Path, data: bytes) -> None:
    """A reader finds the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{secrets.token_hex(8)}")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
