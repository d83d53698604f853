"""Adds, replaces and removes adapters in the folder that the engines serve from."""

import asyncio
import contextlib
import ctypes
import errno
import fcntl
import logging
import os
import re
import secrets
import shutil
import tarfile
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import IO, Any

from fastapi import HTTPException

from loraplex_client.errors import InvalidArgumentError, LoraplexError, NotFoundError
from loraplex_client.uploads import CONFIG_FILE, is_uploadable

log = logging.getLogger(__name__)

_NAME = re.compile(r"\w[\w.@=-]{0,99}(/\w[\w.@=-]{0,99}){0,7}")
_MAX_FILES = 64
# An engine takes files younger than a second for a copy in progress, and serves the old version.
_SETTLE_SECONDS = 1.1
_AT_CWD, _EXCHANGE = -100, 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Beside an upload's folder: its lock file, and the version that it is replacing.
_LOCK, _OLD = ".lock", "-old"


async def push(
    root: Path,
    name: str,
    archive: AsyncIterator[bytes],
    check: Callable[[str], Awaitable[dict[str, Any]]],
) -> dict[str, Any]:
    """`check` gets the hidden folder's name, and raises unless it can be served."""
    try:
        _locate(root, name)
        with _claim(root, name) as staged:
            try:
                staged.mkdir()
                with tempfile.TemporaryFile(dir=root) as spool:
                    async for data in archive:
                        await asyncio.to_thread(spool.write, data)
                    await asyncio.to_thread(_unpack, spool, staged)
                settled = time.monotonic() + _SETTLE_SECONDS
                verdict = await check(staged.name)
                await asyncio.sleep(settled - time.monotonic())
                _swap(staged, _locate(root, name))
                return verdict
            finally:
                await asyncio.shield(asyncio.to_thread(_delete, staged))
    except OSError as error:
        _prune(root, name)
        raise _failure("cannot write to the adapter folder", error) from None


async def remove(root: Path, name: str) -> None:
    try:
        hidden = _hide(root, _locate(root, name))
    except FileNotFoundError:
        raise NotFoundError(f"no adapter {name!r} in the adapter folder") from None
    except OSError as error:
        raise _failure(f"cannot remove {name!r}", error) from None
    _prune(root, name)
    await asyncio.to_thread(_delete, hidden)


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
            _delete(path)


def _undo(root: Path, staged: Path, name: str) -> None:
    """If the gateway was killed between the two renames of `_swap`, the old version goes back."""
    old, leftovers = _beside(staged, _OLD), [staged]
    if os.path.lexists(old):
        if not _NAME.fullmatch(name):
            log.warning("%s may be an adapter's only copy: rename it or remove it", old)
        elif os.path.lexists(root / name):
            leftovers.append(old)
        else:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            old.rename(root / name)
    for path in leftovers:
        # Renamed first, so that a gateway whose lock we cannot see never serves half a folder.
        with contextlib.suppress(FileNotFoundError):
            _delete(_hide(root, path))


@contextlib.contextmanager
def _claim(root: Path, name: str) -> Iterator[Path]:
    """A place for an upload. Its lock file holds the adapter's name, and ends with the process."""
    while True:
        staged = root / f".upload-{secrets.token_hex(8)}"
        path = _beside(staged, _LOCK)
        with path.open("xb", buffering=0) as lock:
            try:
                with contextlib.suppress(OSError):  # with no locks, `clean_up` removes nothing
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if path.exists():  # or another gateway's `clean_up` got the lock first
                    lock.write(name.encode())
                    yield staged
                    return
            finally:
                if not os.path.lexists(_beside(staged, _OLD)):
                    path.unlink(missing_ok=True)


def _beside(staged: Path, suffix: str) -> Path:
    return staged.with_name(staged.name + suffix)


def _hide(root: Path, path: Path) -> Path:
    return path.rename(root / f".removed-{secrets.token_hex(8)}")


def _prune(root: Path, name: str) -> None:
    """An empty folder would keep its name from an adapter."""
    with contextlib.suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (root / parent).rmdir()


def _failure(what: str, error: OSError) -> Exception:
    if error.errno in _NO_ROOM:
        return HTTPException(507, f"{what}: {error.strerror}. Free some space, or raise the quota")
    return LoraplexError(f"{what}: {error.strerror}")


def _locate(root: Path, name: str) -> Path:
    """A place that holds nothing, or this one adapter and no other."""
    if not _NAME.fullmatch(name):
        raise InvalidArgumentError(
            "an adapter's name is letters, digits and _ . @ = -, perhaps in folders as a/b"
        )
    place = root / name
    is_inside = any((root / parent / CONFIG_FILE).exists() for parent in Path(name).parents[:-1])
    is_other = place.exists() and not (place / CONFIG_FILE).exists()
    if is_inside or is_other or (not place.is_symlink() and any(place.glob(f"*/**/{CONFIG_FILE}"))):
        raise InvalidArgumentError(f"{name!r} is inside another adapter, or holds other things")
    return place


def _unpack(spool: IO[bytes], folder: Path) -> None:
    """Plain tar only, so nothing can grow. Names come from a fixed set, and no link is made."""
    spool.seek(0)
    try:
        with tarfile.open(fileobj=spool, mode="r:") as archive:
            for count, member in enumerate(archive):
                name = member.name.removeprefix("./")
                if count == _MAX_FILES:
                    raise InvalidArgumentError(f"the upload has more than {_MAX_FILES} entries")
                if member.isdir():
                    continue
                if not member.isreg() or member.issparse() or not is_uploadable(name):
                    raise InvalidArgumentError(
                        f"the upload holds {name[:80]!r}. It may hold only an adapter's config, "
                        "its weights as safetensors, and its tokenizer's files"
                    )
                (folder / name).parent.mkdir(exist_ok=True)
                with (folder / name).open("wb") as file:
                    shutil.copyfileobj(archive.extractfile(member), file)  # type: ignore[arg-type]
                    file.flush()
                    os.fsync(file.fileno())
    except tarfile.TarError as error:
        raise InvalidArgumentError(f"the upload is no whole, uncompressed tar: {error}") from None
    if not (folder / CONFIG_FILE).exists():
        raise InvalidArgumentError(f"the upload has no {CONFIG_FILE}")


def _swap(staged: Path, place: Path) -> None:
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


def _delete(path: Path) -> None:
    if path.is_symlink():  # the operator's, whose target is not ours
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)
