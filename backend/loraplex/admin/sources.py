"""Fills a staged folder, from an upload or from a trainer's folder."""

import asyncio
import os
import shutil
import tarfile
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

from loraplex.registry import staging
from loraplex.registry.files import CONFIG_FILE
from loraplex.runtime.errors import InvalidArgumentError, NotFoundError, shown
from loraplex_client.uploads import is_uploadable

_MAX_FILES = 64


async def receive(archive: AsyncIterator[bytes], folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder.parent) as spool:
        async for data in archive:
            await asyncio.to_thread(spool.write, data)
        await asyncio.to_thread(_unpack, spool, folder)


def copy_from(root: Path, path: str, limit: int, folder: Path) -> None:
    """`path` may be relative to `root`. Neither it nor a link in it may lead out of `root`."""
    outside = InvalidArgumentError(f"lora_path {shown(path)} is not under --load-from")
    try:
        source = (root / path).resolve()
        if not source.is_relative_to(root.resolve()):
            raise outside
        if not (source / CONFIG_FILE).is_file():
            raise NotFoundError(f"lora_path {shown(path)} has no {CONFIG_FILE}")
        files = staging.files_in(source)
    except (OSError, RuntimeError, ValueError):
        raise InvalidArgumentError(f"lora_path {shown(path)} cannot be read") from None
    if not all((source / name).resolve().is_relative_to(root.resolve()) for name in files):
        raise outside
    if sum(file.st_size for file in files.values()) > limit:
        raise InvalidArgumentError(f"lora_path {shown(path)} is over --max-upload")
    staging.copy_adapter(source, folder)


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
