"""Adapters by name: from an `adapter_id` to a selection in host memory, and the listing."""

import threading
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

from loraplex.adapters.cache.host_cache import HostCache, Lease
from loraplex.adapters.cache.hub import download_adapter
from loraplex.adapters.cache.resolver import AdapterResolver, Patterns, Term, is_visible
from loraplex.adapters.peft.files import CONFIG_FILE, Stamp
from loraplex.adapters.peft.reader import Adapter, refusal
from loraplex.adapters.peft.readouts import TASK_NAMES
from loraplex.adapters.selection import Selection, select
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError, NotFoundError, shown
from loraplex.runtime.values import format_size

Report = Callable[[Selection | Exception], None]


class AdapterLoader:
    """Safe to call from any thread."""

    def __init__(self, resolver: AdapterResolver, cache: HostCache, downloaders: Executor) -> None:
        self.cache = cache
        self._resolver = resolver
        self._downloaders = downloaders
        self._downloads: dict[str, Future[Path]] = {}
        self._lock = threading.Lock()

    def canonical(self, adapter_id: str | None, patterns: Patterns = None) -> str:
        """Empty for the base model, by whatever name."""
        name = adapter_id or ""
        return "" if name in self._resolver.base_names and is_visible(name, patterns) else name

    def require(self, adapter_id: str, patterns: Patterns) -> None:
        """Raises unless it names adapters. Reads none of them."""
        self._resolver.resolve(adapter_id, patterns)

    def fetch(
        self, adapter_id: str, lease: Lease, report: Report, patterns: Patterns = None
    ) -> None:
        """Calls `report` at most once, perhaps later and under a lock. Release the lease after."""
        try:
            terms = self._resolver.resolve(adapter_id, patterns)
        except Exception as error:
            report(error)
            return
        if absent := next((term for term in terms if isinstance(term.source, str)), None):

            def resume(download: Future[Path]) -> None:
                error = download.cancelled() or download.exception()
                if isinstance(error, Exception):
                    report(self._explain(absent.name, error))
                elif not error:
                    self.fetch(adapter_id, lease, report, patterns)

            self._download(str(absent.source)).add_done_callback(resume)
        else:
            folders = [Path(term.source) for term in terms]
            self.cache.acquire(lease, folders, lambda: report(self._select(terms, lease)))

    def pin(self, names: Sequence[str]) -> list[Selection]:
        """Reads those adapters now, and keeps them from eviction. Call it once, at start-up."""
        selections = []
        for name in names:
            lease, outcome = Lease(), Future[Selection | Exception]()
            self.fetch(name, lease, outcome.set_result)
            if isinstance(selection := outcome.result(), Exception):
                raise InvalidArgumentError(f"cannot pin {shown(name)}: {selection}")
            self.cache.pin(lease.entries)
            self.cache.release(lease)
            selections.append(selection)
        if self.cache.num_bytes > self.cache.capacity:
            raise InvalidArgumentError(
                f"the pinned adapters take {format_size(self.cache.num_bytes)}: raise --host-cache"
            )
        return selections

    def describe(
        self, in_pool: Container[str], adapter_id: str | None, patterns: Patterns
    ) -> list[dict[str, Any]]:
        """Every adapter, or those that an id names. Reads configs only, so digests and faults in
        the weights are known after a first load."""
        if adapter_id is None:
            names = self._resolver.names(patterns)
        elif self.canonical(adapter_id, patterns):
            names = [term.name for term in self._resolver.resolve(adapter_id, patterns)]
        else:
            names = [adapter_id]  # the base model
        listing = []
        for name in names:
            try:
                listing.append({"name": name, **self._describe(name, in_pool)})
            except (NotFoundError, FileNotFoundError):
                continue  # removed just now
            except (LoraplexError, OSError) as error:
                listing.append({"name": name, "error": str(error)})
        return listing

    def check_upload(self, upload: str, name: str) -> Adapter:
        """Reads it as a request would, and keeps nothing."""
        folder = self._resolver.staged(upload, name)
        try:
            return self.cache.reader.read(folder, Stamp.of(folder))
        except (InvalidArgumentError, OSError) as error:
            raise refusal(name, error) from None

    def close(self) -> None:
        self._downloaders.shutdown(wait=False, cancel_futures=True)
        self.cache.close()

    def _download(self, hub_id: str) -> Future[Path]:
        def download() -> Path:
            try:
                folder = download_adapter(hub_id, self.cache.reader.check_size)
                return self._resolver.downloaded.setdefault(hub_id, folder)
            finally:
                with self._lock:
                    del self._downloads[hub_id]

        with self._lock:
            if hub_id not in self._downloads:
                self._downloads[hub_id] = self._downloaders.submit(download)
            return self._downloads[hub_id]

    def _explain(self, name: str, error: Exception) -> Exception:
        """Why a download failed, for the name that the request gave."""
        if isinstance(error, InvalidArgumentError):
            return refusal(name, error)
        if isinstance(error, LoraplexError) and (readings := self._resolver.readings(name)):
            return type(error)(f"{readings}. As a hub id: {error}")
        return error

    def _select(self, terms: Sequence[Term], lease: Lease) -> Selection | Exception:
        named, pinned = [], set()
        for name, weight, folder in terms:
            entry = lease.entries[Path(folder)]
            if entry.adapter is None:
                return refusal(name, entry.fault)
            named.append((name, entry.adapter, weight))
            if folder in self.cache.pinned:
                pinned.add(entry.adapter.digest)
        try:
            return select(named, self.cache.reader.text.base, frozenset(pinned))
        except InvalidArgumentError as error:
            return error

    def _describe(self, name: str, in_pool: Container[str]) -> dict[str, Any]:
        if not self.canonical(name):
            return {"tier": "base"}
        if isinstance(source := self._resolver.source(name), str):
            return {"tier": "hub"}
        stamp, cached = Stamp.of(source), self.cache.latest(source)
        if cached is None or cached.loading:
            cached = None
        adapter = cached and cached.adapter
        facts: dict[str, Any] = {"size": stamp.weights_bytes, "tier": "disk"}
        if adapter:
            facts["tier"] = "pool" if adapter.digest in in_pool else "host"
        if source in self.cache.pinned:
            facts["pinned"] = True
        fault = cached.fault if cached and cached.stamp == stamp else None
        if cached and cached.digest and cached.stamp == stamp:
            facts["digest"] = cached.digest
        if fault and adapter:
            return facts | {"warnings": [f"an earlier version is served, because {fault}"]}
        self.cache.reader.check_sizes(stamp)
        config, warnings = self.cache.reader.check_config((source / CONFIG_FILE).read_bytes())
        facts["rank"] = config.method.ranks[-1]
        if task := TASK_NAMES.get(config.task or "", "embed" if "modules.json" in stamp else None):
            facts["task"] = task
        try:
            warnings += self.cache.reader.check_files(source, stamp)
        except InvalidArgumentError as error:
            fault = fault or str(error)
        if fault:
            facts["error"] = fault
        elif adapter and "digest" in facts:
            warnings = adapter.warnings  # with those that only its weights show
        return facts | ({"warnings": list(warnings)} if warnings else {})
