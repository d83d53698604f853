"""Adapters by name: from an `adapter_id` to a selection in host memory, and the listing."""

import threading
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

from loraplex.adapters.catalog import Catalog, Patterns, Term, is_visible
from loraplex.adapters.files import CONFIG_FILE, Stamp
from loraplex.adapters.hub import download_adapter
from loraplex.adapters.reader import Adapter, refusal
from loraplex.adapters.selection import Selection, select
from loraplex.adapters.store import AdapterStore, Claim
from loraplex.errors import InvalidArgumentError, LoraplexError, NotFoundError, shown
from loraplex.values import format_size

Report = Callable[[Selection | Exception], None]


class Library:
    """Safe to call from any thread."""

    def __init__(self, catalog: Catalog, store: AdapterStore, downloaders: Executor) -> None:
        self.store = store
        self._catalog = catalog
        self._downloaders = downloaders
        self._downloads: dict[str, Future[Path]] = {}
        self._lock = threading.Lock()

    def canonical(self, adapter_id: str | None, patterns: Patterns = None) -> str:
        """Empty for the base model, by whatever name."""
        name = adapter_id or ""
        return "" if name in self._catalog.base_names and is_visible(name, patterns) else name

    def require(self, adapter_id: str, patterns: Patterns) -> None:
        """Raises unless it names adapters. Reads none of them."""
        self._catalog.resolve(adapter_id, patterns)

    def fetch(
        self, adapter_id: str, claim: Claim, report: Report, patterns: Patterns = None
    ) -> None:
        """Calls `report` at most once, perhaps later and under a lock. Release the claim after."""
        try:
            terms = self._catalog.resolve(adapter_id, patterns)
        except Exception as error:
            report(error)
            return
        if absent := next((term for term in terms if isinstance(term.source, str)), None):

            def resume(download: Future[Path]) -> None:
                error = download.cancelled() or download.exception()
                if isinstance(error, Exception):
                    report(self._explain(absent.name, error))
                elif not error:
                    self.fetch(adapter_id, claim, report, patterns)

            self._download(str(absent.source)).add_done_callback(resume)
        else:
            folders = [Path(term.source) for term in terms]
            self.store.acquire(claim, folders, lambda: report(self._select(terms, claim)))

    def pin(self, names: Sequence[str]) -> list[Selection]:
        """Reads those adapters now, and keeps them from eviction. Call it once, at start-up."""
        selections = []
        for name in names:
            claim, outcome = Claim(), Future[Selection | Exception]()
            self.fetch(name, claim, outcome.set_result)
            if isinstance(selection := outcome.result(), Exception):
                raise InvalidArgumentError(f"cannot pin {shown(name)}: {selection}")
            self.store.pinned = {*self.store.pinned, *claim.versions}
            self.store.release(claim)
            selections.append(selection)
        if self.store.num_bytes > self.store.capacity:
            raise InvalidArgumentError(
                f"the pinned adapters take {format_size(self.store.num_bytes)}: raise --host-cache"
            )
        return selections

    def describe(
        self, in_pool: Container[str], adapter_id: str | None, patterns: Patterns
    ) -> list[dict[str, Any]]:
        """Every adapter, or those that an id names. Reads configs only, so digests and faults in
        the weights are known after a first load."""
        if adapter_id is None:
            names = self._catalog.names(patterns)
        elif self.canonical(adapter_id, patterns):
            names = [term.name for term in self._catalog.resolve(adapter_id, patterns)]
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
        folder = self._catalog.staged(upload, name)
        try:
            return self.store.reader.read(folder, Stamp.of(folder))
        except (InvalidArgumentError, OSError) as error:
            raise refusal(name, error) from None

    def close(self) -> None:
        self._downloaders.shutdown(wait=False, cancel_futures=True)
        self.store.close()

    def _download(self, hub_id: str) -> Future[Path]:
        def download() -> Path:
            try:
                folder = download_adapter(hub_id, self.store.reader.check_size)
                return self._catalog.downloaded.setdefault(hub_id, folder)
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
        if isinstance(error, LoraplexError) and (readings := self._catalog.readings(name)):
            return type(error)(f"{readings}. As a hub id: {error}")
        return error

    def _select(self, terms: Sequence[Term], claim: Claim) -> Selection | Exception:
        named, pinned = [], set()
        for name, weight, folder in terms:
            version = claim.versions[Path(folder)]
            if version.adapter is None:
                return refusal(name, version.fault)
            named.append((name, version.adapter, weight))
            if folder in self.store.pinned:
                pinned.add(version.adapter.digest)
        try:
            return select(named, self.store.reader.text.base, frozenset(pinned))
        except InvalidArgumentError as error:
            return error

    def _describe(self, name: str, in_pool: Container[str]) -> dict[str, Any]:
        if not self.canonical(name):
            return {"tier": "base"}
        if isinstance(source := self._catalog.source(name), str):
            return {"tier": "hub"}
        stamp, version = Stamp.of(source), self.store.latest(source)
        if version is None or version.loading:
            version = None
        adapter = version and version.adapter
        entry: dict[str, Any] = {"size": stamp.weights_bytes, "tier": "disk"}
        if adapter:
            entry["tier"] = "pool" if adapter.digest in in_pool else "host"
        if source in self.store.pinned:
            entry["pinned"] = True
        fault = version.fault if version and version.stamp == stamp else None
        if version and version.digest and version.stamp == stamp:
            entry["digest"] = version.digest
        if fault and adapter:
            return entry | {"warnings": [f"an earlier version is served, because {fault}"]}
        self.store.reader.check_sizes(stamp)
        config, warnings = self.store.reader.check_config((source / CONFIG_FILE).read_bytes())
        entry["rank"] = max([config.rank, *config.rank_pattern.values()])
        try:
            warnings += self.store.reader.check_files(source, stamp)
        except InvalidArgumentError as error:
            fault = fault or str(error)
        if fault:
            entry["error"] = fault
        elif adapter and "digest" in entry:
            warnings = adapter.warnings  # with those that only its weights show
        return entry | ({"warnings": list(warnings)} if warnings else {})
