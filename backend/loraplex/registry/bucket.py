"""Adapters in a bucket: plain objects under NAME/, or versions that a history lists.

A history changes by a conditional write, so replicas never give one number to two versions.
"""

import contextlib
import logging
import os
import random
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path

from loraplex.registry.disk_cache import DiskCache, Download
from loraplex.registry.files import ADAPTER_FILES, CONFIG_FILE, SEALED
from loraplex.registry.interface import ALIASES, HISTORIES, RECORD, Change, Found, Registry
from loraplex.registry.names import Patterns, is_new_name, is_plain_path, split_version
from loraplex.registry.objects import Objects
from loraplex.registry.records import Alias, FileName, History, R, Record, parse_record
from loraplex.registry.staging import files_in
from loraplex.runtime.errors import UnavailableError, shown

log = logging.getLogger(__name__)

_REMEMBERED_NAMES, _ATTEMPTS = 16384, 30
_PROBE_SECONDS = 1.0
# Files that no history lists may be another replica's push, until they are this old.
_ORPHAN_SECONDS = 24 * 3600
_SUBFOLDERS = {name.partition("/")[0] for name in ADAPTER_FILES if "/" in name}


class _Entry(Record):
    """All that the bucket says of one name."""

    alias: Alias | None = None
    history: History = History()
    objects: dict[FileName, tuple[int, str | None]] = {}  # noqa: RUF012


class BucketRegistry(Registry):
    is_remote, lag_seconds = True, 0.4

    def __init__(self, url: str, cache: DiskCache) -> None:
        self._url, self._objects, self._cache = url.rstrip("/"), Objects(url.rstrip("/")), cache
        self.staging = cache.home
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, tuple[float, _Entry]] = OrderedDict()
        self._outage: UnavailableError | None = None

    def find(self, name: str, number: int | None = None) -> Found | None:
        entry = self._entry(name)
        if version := entry.history.get(number or entry.history.current):
            files = {file: (size, None) for file, size in version.files.items()}
            return Found(self._download(f"{_sealed(name)}/{version.id}", files), version.version)
        return Found(self._download(name, entry.objects)) if entry.objects and not number else None

    def names(self, patterns: Patterns) -> Iterator[str]:
        stems = [re.split(r"[*?\[]", pattern)[0] for pattern in patterns or ()]
        folder = os.path.commonprefix(stems).rpartition("/")[0]  # noqa: RUF071
        folder = folder if is_plain_path(folder) else ""
        for item in self._objects.below(folder) if patterns is None or stems else ():
            parent, _, file = item["path"].rpartition("/")
            if file == CONFIG_FILE and is_plain_path(parent):
                yield parent
        # A removed adapter keeps its record, and no version.
        for item in self._objects.below(f"{HISTORIES}/{folder}".rstrip("/")):
            if item["path"].endswith(f"/{CONFIG_FILE}"):
                yield item["path"].removeprefix(f"{HISTORIES}/").rpartition(f"/{SEALED}/")[0]

    def history(self, name: str) -> History:
        return self._entry(name).history

    def commit(self, name: str, change: Change, files: Mapping[str, Path]) -> History:
        for id_, folder in files.items():
            for file in sorted(files_in(folder), key=CONFIG_FILE.__eq__):
                self._objects.write(f"{_sealed(name)}/{id_}/{file}", folder / file)
        for attempt in range(_ATTEMPTS):
            found = self._objects.read(path := f"{HISTORIES}/{name}/{RECORD}")
            old = parse_record(History, found[0], path) if found else History()
            if (new := change(old)).current is None:
                # First, or a kill would bring back the plain objects that a push had covered.
                plain = sorted(self._plain_objects(name), key=CONFIG_FILE.__ne__)
                self._objects.delete([f"{name}/{file}" for file in plain])
            if self._objects.replace(path, new.dump(), found and found[1]):
                self._forget(name)
                with contextlib.suppress(UnavailableError):
                    self._drop_unused(name, old, new)
                return new
            time.sleep(random.uniform(0, 0.02 * attempt))
        raise UnavailableError(f"others keep changing {shown(name)}. Try again")

    def targets(self, name: str) -> dict[str, float] | None:
        alias = self._entry(name).alias
        return alias.targets if alias else None

    def set_targets(self, name: str, targets: Mapping[str, float] | None) -> None:
        if targets is None:
            self._objects.delete([f"{ALIASES}/{name}/{RECORD}"])
        else:
            self._objects.write(f"{ALIASES}/{name}/{RECORD}", Alias(targets=dict(targets)).dump())
        self._forget(name)

    def aliases(self) -> Iterator[str]:
        for item in self._objects.below(ALIASES):
            yield item["path"].removeprefix(f"{ALIASES}/").removesuffix(f"/{RECORD}")

    def _download(self, folder: str, files: Mapping[str, tuple[int, str | None]]) -> Download:
        return Download(
            self._cache,
            f"{self._url}/{folder} {sorted(files.items())}",
            {file: size for file, (size, _) in files.items()},
            lambda file, path: self._objects.download(f"{folder}/{file}", *files[file], path),
        )

    def _entry(self, name: str) -> _Entry:
        """At most `lag_seconds` old. While the bucket is down, it is the last one that was seen."""
        if not (is_plain_path(name) and name.isprintable()) or ":" in name or len(name) > 512:
            return _Entry()
        asked, key = time.monotonic(), f"{self._url}/{name}"
        read, entry = self._entries.get(name, (0.0, None))
        if entry is not None and asked - read < self.lag_seconds:
            return entry
        if (outage := self._outage) is None:
            try:
                entry = self._look_up(name)
            except UnavailableError as error:
                self._note_outage(outage := error)
            else:
                self._cache.note(key, None if entry == _Entry() else entry.dump())
                self._remember(name, asked, entry)
                return entry
        if data := self._cache.recall(key):
            return parse_record(_Entry, data, f"the cached record of {shown(name)}")
        if entry is None and split_version(name)[1] is None:
            raise UnavailableError(f"adapter {shown(name)} is not cached, and {outage}")
        return entry or _Entry()

    def _look_up(self, name: str) -> _Entry:
        history = self._record(History, HISTORIES, name) or History()
        objects = self._plain_objects(name) if history.current is None else {}
        return _Entry(alias=self._record(Alias, ALIASES, name), history=history, objects=objects)

    def _record(self, kind: type[R], home: str, name: str) -> R | None:
        found = self._objects.read(path := f"{home}/{name}/{RECORD}") if is_new_name(name) else None
        return parse_record(kind, found[0], path) if found else None

    def _plain_objects(self, name: str) -> dict[str, tuple[int, str | None]]:
        if not self._objects.exists(f"{name}/{CONFIG_FILE}"):
            return {}
        items, folders = self._objects.children(name)
        for folder in folders:
            if folder.rpartition("/")[2] in _SUBFOLDERS:
                items += self._objects.children(folder)[0]
        files = {item["path"][len(name) + 1 :]: (item["size"], item["e_tag"]) for item in items}
        return {file: facts for file, facts in files.items() if file in ADAPTER_FILES}

    def _drop_unused(self, name: str, old: History, new: History) -> None:
        """The version that was current stays for a while: a replica may be fetching it."""
        kept = {each.id for each in (*new.versions, old.get(old.current)) if each and new.versions}
        known, unused = {each.id for each in old.versions}, []
        for item in self._objects.below(_sealed(name)):
            id_ = item["path"].removeprefix(f"{_sealed(name)}/").partition("/")[0]
            is_stale = time.time() - item["last_modified"].timestamp() > _ORPHAN_SECONDS
            if id_ not in kept and (id_ in known or is_stale or not new.versions):
                unused.append(item["path"])
        self._objects.delete(unused)

    def _remember(self, name: str, asked: float, entry: _Entry) -> None:
        with self._lock:
            self._entries.pop(name, None)
            self._entries[name] = asked, entry
            if len(self._entries) > _REMEMBERED_NAMES:
                self._entries.popitem(last=False)

    def _forget(self, name: str) -> None:
        with self._lock:
            self._entries.pop(name, None)

    def _note_outage(self, error: UnavailableError) -> None:
        """From now on no look-up waits for the bucket. A thread notices when it is back."""

        def probe() -> None:
            while self._outage:
                with contextlib.suppress(UnavailableError):
                    self._objects.exists(f"{HISTORIES}/{RECORD}")
                    self._outage = None
                    return log.warning("%s is back", self._url)
                time.sleep(_PROBE_SECONDS)

        with self._lock:
            if self._outage is None:
                self._outage = error
                log.warning("only cached adapters of %s are served, as %s", self._url, error)
                threading.Thread(target=probe, name="loraplex-bucket", daemon=True).start()


def _sealed(name: str) -> str:
    return f"{HISTORIES}/{name}/{SEALED}"
