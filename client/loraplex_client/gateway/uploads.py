"""Adds, replaces and removes adapters in the folder that the engines serve from."""

import asyncio
import contextlib
import ctypes
import errno
import os
import re
import secrets
import shutil
import tarfile
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import IO, Any

from loraplex_client.errors import InvalidArgumentError, LoraplexError, NotFoundError
from loraplex_client.uploads import CONFIG_FILE, is_uploadable

_NAME = re.compile(r"\w[\w.@=-]{0,99}(/\w[\w.@=-]{0,99}){0,7}")
_MAX_FILES = 64
# An engine takes files younger than a second for a copy in progress, and serves the old version.
_SETTLE_SECONDS = 1.1
_AT_CWD, _EXCHANGE = -100, 2


async def push(
    root: Path,
    name: str,
    archive: AsyncIterator[bytes],
    check: Callable[[str], Awaitable[dict[str, Any]]],
) -> dict[str, Any]:
    """`check` gets the hidden folder's name, and raises unless it can be served."""
    staged = root / f".upload-{secrets.token_hex(8)}"
    try:
        _locate(root, name)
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
    except OSError as error:
        remedy = ". Free some space" if error.errno == errno.ENOSPC else ""
        raise LoraplexError(
            f"cannot write to the adapter folder: {error.strerror}{remedy}"
        ) from None
    finally:
        await asyncio.shield(asyncio.to_thread(_delete, staged))


async def remove(root: Path, name: str) -> None:
    hidden = root / f".removed-{secrets.token_hex(8)}"
    try:
        _locate(root, name).rename(hidden)
    except FileNotFoundError:
        raise NotFoundError(f"no adapter {name!r} in the adapter folder") from None
    except OSError as error:
        raise LoraplexError(f"cannot remove {name!r}: {error.strerror}") from None
    with contextlib.suppress(OSError):  # an empty folder would keep its name from an adapter
        for parent in Path(name).parents[:-1]:
            (root / parent).rmdir()
    await asyncio.to_thread(_delete, hidden)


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
        old = place.rename(staged.with_name(f"{staged.name}-old"))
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
