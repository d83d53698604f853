"""Changes to one model's adapters: pushes, rollbacks, removals and aliases."""

import asyncio
import contextlib
import errno
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastapi import HTTPException

import loraplex_client
from loraplex.registry import staging
from loraplex.registry.disk_cache import Download
from loraplex.registry.interface import Change, Registry
from loraplex.registry.names import names_in, require_new_name, split_version
from loraplex.registry.records import History, Version, new_id
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError, NotFoundError, shown

Json = dict[str, Any]
# Gets a hidden folder's name, and raises unless the adapter in it can be served.
Check = Callable[[str], Awaitable[Json]]
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Store:
    """When a change returns, every replica serves it."""

    def __init__(self, registry: Registry, keep_versions: int) -> None:
        self.registry, self._keep_versions = registry, keep_versions

    async def push(
        self,
        name: str,
        fill: Callable[[Path], Awaitable[None]],
        check: Check,
        *,
        is_load: bool = False,
    ) -> Json:
        require_new_name(name)
        with _writing():
            await asyncio.to_thread(self.registry.check_place, name)
            targets = await asyncio.to_thread(self.registry.targets, name)
            if targets and not _only_versions_of(name, targets):
                raise InvalidArgumentError(
                    f"{shown(name)} is an alias, which would hide the upload"
                )
            with staging.claim(self.registry.staging, name) as folder:
                await fill(folder)
                verdict = await check(folder.name)
                version = _version_of(folder, verdict["digest"])

                def add(history: History) -> History:
                    is_loaded = is_load and (history.is_loaded or not history.versions)
                    return history.added(version).model_copy(update={"is_loaded": is_loaded})

                history = await self._commit(name, add, {version.id: folder}, check)
        hidden = [f"the alias {shown(name)} still decides which version answers"] if targets else []
        return verdict | {"version": history.current, "warnings": verdict["warnings"] + hidden}

    async def history(self, name: str) -> History:
        require_new_name(name)
        history = await asyncio.to_thread(self.registry.history, name)
        if not history.versions and not await asyncio.to_thread(self.registry.find, name):
            raise NotFoundError(f"no adapter {name!r} in the adapter folder")
        return history

    async def roll_back(self, name: str, number: int | None, check: Check) -> Version:
        (await self.history(name)).rolled_back(name, number)  # so that a refusal writes nothing
        with _writing():
            new = await self._commit(name, lambda old: old.rolled_back(name, number), {}, check)
        version = new.get(new.current)
        assert version is not None
        return version

    async def remove(self, name: str) -> None:
        require_new_name(name)
        await asyncio.to_thread(self.registry.check_place, name)
        await self.history(name)
        if await asyncio.to_thread(self._aliased, name):
            raise InvalidArgumentError(
                f"an alias leads to {shown(name)}. Change or remove it first"
            )
        with _writing():
            await asyncio.to_thread(
                self.registry.commit, name, lambda old: History(last=old.last), {}
            )
        await asyncio.sleep(self.registry.lag_seconds)

    async def set_alias(self, name: str, targets: Mapping[str, float] | None) -> None:
        """The targets are known to exist."""
        require_new_name(name)
        with _writing():
            await asyncio.to_thread(self._check_alias, name, targets)
            await asyncio.to_thread(self.registry.set_targets, name, targets)
        await asyncio.sleep(self.registry.lag_seconds)

    def _check_alias(self, name: str, targets: Mapping[str, float] | None) -> None:
        if targets is None:
            if not self.registry.targets(name):
                raise NotFoundError(f"no alias {shown(name)}")
            return
        plain, number = split_version(name)
        is_taken = self.registry.find(name) or (number and self.registry.find(plain))
        if is_taken and not _only_versions_of(name, targets):
            raise InvalidArgumentError(
                f"{shown(name)} is an adapter, so its alias may name only its versions, as {name}@1"
            )
        seen, ahead = set[str](), [part for target in targets for part in names_in(target)]
        while ahead:
            if (part := ahead.pop()) == name:
                raise InvalidArgumentError(f"the alias {shown(name)} would lead back to itself")
            if part not in seen:
                seen.add(part)
                ahead += (
                    x for target in self.registry.targets(part) or () for x in names_in(target)
                )

    async def _commit(
        self, name: str, change: Change, files: dict[str, Path], check: Check
    ) -> History:
        async with self._unversioned(name, check) as (earlier, earlier_files):
            history = await asyncio.to_thread(self.registry.history, name)
            may_trim = len(history.versions) + 2 > self._keep_versions
            spared = await asyncio.to_thread(self._aliased, name) if may_trim else set()

            def whole(history: History) -> History:
                if earlier and history.current is None:
                    history = history.added(earlier).model_copy(update={"is_loaded": False})
                return change(history).trimmed(self._keep_versions, spared)

            work = asyncio.to_thread(self.registry.commit, name, whole, files | earlier_files)
            history = await work
        await asyncio.sleep(self.registry.lag_seconds)
        return history

    @contextlib.asynccontextmanager
    async def _unversioned(
        self, name: str, check: Check
    ) -> AsyncIterator[tuple[Version | None, dict[str, Path]]]:
        """Files that were put there by hand become a version, so that they can come back."""
        found = await asyncio.to_thread(self.registry.find, name)
        if found is None or found.version is not None:
            yield None, {}
            return
        with staging.claim(self.registry.staging, name) as folder:
            await asyncio.to_thread(_copy, found.source, folder)
            try:
                digest = (await check(folder.name))["digest"]
            except loraplex_client.InvalidArgumentError:
                digest = None
            version = _version_of(folder, digest)
            yield version, {version.id: folder}

    def _aliased(self, name: str) -> set[int]:
        """The versions that aliases name, with 0 for the adapter itself."""
        targets = (
            x for alias in self.registry.aliases() for x in self.registry.targets(alias) or ()
        )
        parts = (split_version(part) for target in targets for part in names_in(target))
        return {number or 0 for plain, number in parts if plain == name}


def _copy(source: Path | Download, folder: Path) -> None:
    if isinstance(source, Download):
        _hold, source = source.fetch(), source.folder
    staging.copy_adapter(source, folder)


def _version_of(folder: Path, digest: str | None) -> Version:
    sizes = {name: file.st_size for name, file in staging.files_in(folder).items()}
    return Version(id=new_id(), files=sizes, digest=digest, created=int(time.time()))


def _only_versions_of(name: str, targets: Mapping[str, float]) -> bool:
    parts = [split_version(part) for target in targets for part in names_in(target)]
    return all(plain == name and number for plain, number in parts)


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot write to the adapter folder: {error.strerror}"
        if error.errno in _NO_ROOM:
            raise HTTPException(507, f"{cause}. Free some space, or raise the quota") from None
        raise LoraplexError(cause) from None
