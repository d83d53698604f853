"""From an `adapter_id` to a selection in host memory."""

import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from loraplex.adapters.cache.host_cache import HostCache, Lease
from loraplex.adapters.cache.hub import download_adapter
from loraplex.adapters.cache.resolver import AdapterResolver, Term
from loraplex.adapters.peft.files import Stamp
from loraplex.adapters.peft.reader import Adapter, refusal
from loraplex.adapters.selection import Selection, select
from loraplex.registry.disk_cache import Download
from loraplex.registry.names import Patterns, is_visible, split_version
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError, shown
from loraplex.runtime.values import format_size

Outcome = Selection | Exception | None  # None if an alias leads to the base model


class AdapterLoader:
    """Safe to call from any thread."""

    def __init__(self, resolver: AdapterResolver, cache: HostCache, downloaders: Executor) -> None:
        self.cache, self.resolver = cache, resolver
        self._downloaders = downloaders
        self._downloads: dict[str, Future[Any]] = {}
        # By name: the pinned folder, and what keeps it on the disk.
        self._pins: dict[str, tuple[Path, object]] = {}
        self._lock = threading.Lock()

    def canonical(self, adapter_id: str | None, patterns: Patterns = None) -> str:
        """Empty for the base model, by any name that the settings give it."""
        name = adapter_id or ""
        return "" if name in self.resolver.base_names and is_visible(name, patterns) else name

    def fetch(
        self,
        adapter_id: str,
        lease: Lease,
        report: Callable[[Outcome], None],
        patterns: Patterns = None,
        user: str | None = None,
        holds: tuple[object, ...] = (),
    ) -> None:
        """Calls `report` at most once, perhaps later and under a lock. Release the lease after.

        `holds` keep files in the disk cache until they have been read.
        """
        user = user or secrets.token_hex(8)  # so that a download changes no split's side
        try:
            terms = self.resolver.resolve(adapter_id, patterns, user)
            held = {t: t.source.hold() for t in terms if isinstance(t.source, Download)}
        except Exception as error:
            return report(error)
        if not terms:
            return report(None)
        holds = (*holds, *held.values())
        if absent := next(
            (t for t in terms if isinstance(t.source, str) or not held.get(t, 1)), None
        ):

            def resume(download: Future[Any]) -> None:
                error = download.cancelled() or download.exception()
                if isinstance(error, Exception):
                    report(self._explain(absent.name, error))
                elif not error:
                    kept = (*holds, download.result())
                    self.fetch(adapter_id, lease, report, patterns, user, kept)

            return self._download(absent).add_done_callback(resume)
        for term in terms:
            self._move_pin(term, held.get(term))
        lease.holds = holds

        def on_ready() -> None:
            lease.holds = ()
            report(self._select(terms, lease, patterns))

        return self.cache.acquire(lease, [*map(_folder, terms)], on_ready)

    def pin(self, names: Sequence[str]) -> list[Selection]:
        """Reads those adapters now, and keeps them from eviction. Call it once, at start-up."""
        selections = []
        for name in names:
            lease, outcome = Lease(), Future[Outcome]()
            self.fetch(name, lease, outcome.set_result, user=name)
            if not isinstance(selection := outcome.result(), Selection):
                raise InvalidArgumentError(f"cannot pin {shown(name)}: {selection or 'no adapter'}")
            self.cache.pin(lease.entries)
            for term in self.resolver.resolve(name, user=name):
                hold = term.source.hold() if isinstance(term.source, Download) else None
                self._pins[term.name] = _folder(term), hold
            self.cache.release(lease)
            selections.append(selection)
        if self.cache.num_bytes > self.cache.capacity:
            raise InvalidArgumentError(
                f"the pinned adapters take {format_size(self.cache.num_bytes)}: raise --host-cache"
            )
        return selections

    def check_upload(self, upload: str, name: str) -> Adapter:
        """Reads it as a request would, and keeps nothing."""
        folder = self.resolver.staged(upload, name)
        try:
            return self.cache.reader.read(folder, Stamp.of(folder))
        except (InvalidArgumentError, OSError) as error:
            raise refusal(name, error) from None

    def close(self) -> None:
        self._downloaders.shutdown(wait=False, cancel_futures=True)
        self.cache.close()

    def _move_pin(self, term: Term, hold: object) -> None:
        """A pin follows its name to each new version."""
        if term.name in self._pins and not self.resolver.targets(term.name):
            with self._lock:
                old, self._pins[term.name] = self._pins[term.name][0], (_folder(term), hold)
                if old != _folder(term):
                    self.cache.pin([_folder(term)])
                    if all(old != folder for folder, _ in self._pins.values()):
                        self.cache.unpin(old)

    def _download(self, term: Term) -> Future[Any]:
        source, check_size = term.source, self.cache.reader.check_size
        key = source.key if isinstance(source, Download) else str(source)

        def download() -> object:
            try:
                if isinstance(source, Download):
                    return source.fetch(check_size)
                return self.resolver.downloaded.setdefault(key, download_adapter(key, check_size))
            finally:
                with self._lock:
                    del self._downloads[key]

        with self._lock:
            if key not in self._downloads:
                self._downloads[key] = self._downloaders.submit(download)
            return self._downloads[key]

    def _explain(self, name: str, error: Exception) -> Exception:
        """Why a download failed, for the name that the request gave."""
        if isinstance(error, InvalidArgumentError):
            return refusal(name, error)
        if isinstance(error, LoraplexError) and (readings := self.resolver.readings(name)):
            return type(error)(f"{readings}. As a hub id: {error}")
        return error

    def _select(self, terms: Sequence[Term], lease: Lease, patterns: Patterns) -> Outcome:
        named, pinned = [], set()
        for term in terms:
            entry = lease.entries[_folder(term)]
            if entry.adapter is None:
                return refusal(term.name, entry.fault)
            named.append((term.name, entry.adapter, term.weight))
            if entry.folder in self.cache.pinned:
                pinned.add(entry.adapter.digest)
        try:
            selection = select(named, self.cache.reader.text.base, frozenset(pinned))
        except InvalidArgumentError as error:
            return error
        return replace(selection, version=_version(terms, patterns))


def _folder(term: Term) -> Path:
    return term.source.folder if isinstance(term.source, Download) else Path(term.source)


def _version(terms: Sequence[Term], patterns: Patterns) -> str:
    """The id that asks for exactly these. Empty if it adds nothing, or names a hidden adapter."""
    is_new = any(t.exact != t.name or split_version(t.exact)[1] for t in terms)
    spellings = ((t.exact, split_version(t.exact)[0]) for t in terms)
    if not is_new or not all(any(is_visible(x, patterns) for x in own) for own in spellings):
        return ""
    if len(terms) == 1 and terms[0].weight == 1:
        return terms[0].exact
    return "+".join(f"{term.exact}:{term.weight!r}" for term in terms)
