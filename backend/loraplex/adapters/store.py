"""The bounded host cache between the disk and the pool."""

import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

from loraplex.adapters.files import CONFIG_FILE, Stamp
from loraplex.adapters.reader import Adapter, AdapterReader
from loraplex.adapters.versions import Version

_SWEEP_SECONDS, _SWEEP_FOLDERS = 0.5, 256


@dataclass(eq=False)
class Claim:
    """A request's hold on its adapters. Once granted, they stay in memory until it is released."""

    stamps: dict[Path, Stamp] = field(default_factory=dict)
    on_ready: Callable[[], None] | None = None
    versions: dict[Path, Version] = field(default_factory=dict)
    released: bool = False


class AdapterStore:
    """Safe to call from any thread.

    Claims are granted in order, as far as the cache has room. That prefetches for waiting
    requests, and bounds a cold adapter's wait however busy the others are. `on_drop` gets the
    digest of each adapter that leaves. Both kinds of callback run under the lock: keep them short.
    """

    def __init__(self, reader: AdapterReader, loaders: Executor, capacity: int) -> None:
        self.reader = reader
        self.capacity = capacity
        self.pinned: Collection[Path] = ()
        self.on_drop: Callable[[str], None] = lambda digest: None
        self.num_bytes = self.num_loads = self.num_drops = 0
        self._loaders = loaders
        self._lock = threading.Lock()
        self._latest: OrderedDict[Path, Version] = OrderedDict()  # least lately swept first
        self._idle: dict[Version, None] = {}  # least lately used first
        self._tokenizers: dict[object, tuple[int, int]] = {}  # users, and bytes
        self._num_granted = 0
        self._queue: deque[Claim] = deque()
        self._closed = threading.Event()
        threading.Thread(target=self._sweep, name="loraplex-sweeper", daemon=True).start()

    def acquire(
        self, claim: Claim, folders: Collection[Path], on_ready: Callable[[], None]
    ) -> None:
        """Calls `on_ready` once none of `claim.versions` is loading, unless released first."""
        claim.stamps = {folder: Stamp.of(folder) for folder in folders}
        with self._lock:
            if not claim.released:
                claim.on_ready = on_ready
                self._queue.append(claim)
                self._grant()

    def release(self, claim: Claim) -> None:
        with self._lock:
            versions, claim.versions, claim.released, claim.on_ready = (
                claim.versions,
                {},
                True,
                None,
            )
            self._num_granted -= bool(versions)
            for version in versions.values():
                version.users -= 1
                self._settle(version)
            self._grant()

    def latest(self, folder: Path) -> Version | None:
        return self._latest.get(folder)

    def close(self) -> None:
        self._closed.set()
        self._loaders.shutdown(wait=False, cancel_futures=True)

    def _grant(self) -> None:
        while self._queue and not self._closed.is_set():
            claim = self._queue[0]
            if not claim.released:
                found = {
                    folder: self._find(folder, stamp) for folder, stamp in claim.stamps.items()
                }
                need = sum(self._guess(claim.stamps[f]) for f in found if found[f] is None)
                self._evict(self.capacity - need, sparing=found.values())
                # A lone request may pass the bound, or an adapter that large could never run.
                if need and self._num_granted and self.num_bytes + need > self.capacity:
                    break
                self._num_granted += 1
                for folder, known in found.items():
                    version = claim.versions[folder] = known or self._start(
                        folder, claim.stamps[folder]
                    )
                    self._idle.pop(version, None)
                    version.users += 1
                    if version.loading:
                        version.waiters.append(partial(_notify, claim))
                _notify(claim)
            self._queue.popleft()
        self._evict(self.capacity)

    def _guess(self, stamp: Stamp) -> int:
        """Nothing for a file that will be refused unread, or it would empty the cache."""
        return stamp.weights_bytes if stamp.weights_bytes <= self.reader.max_bytes else 0

    def _evict(self, limit: int, sparing: Collection[Version | None] = ()) -> None:
        while self.num_bytes > limit:
            if (oldest := next((v for v in self._idle if v not in sparing), None)) is None:
                return
            self._drop(oldest)

    def _find(self, folder: Path, stamp: Stamp) -> Version | None:
        version = self._latest.get(folder)
        return version if version and version.serves(stamp) else None

    def _start(self, folder: Path, stamp: Stamp) -> Version:
        version = Version(folder, stamp, self._guess(stamp))
        old, self._latest[folder] = self._latest.get(folder), version
        if old is not None:
            version.stand_in, version.digest = old.adapter or old.stand_in, old.digest
            self._settle(old)
        self.num_bytes += version.num_bytes
        self.num_loads += 1
        self._loaders.submit(self._load, version)
        return version

    def _load(self, version: Version) -> None:
        adapter = version.read(self.reader)
        with self._lock:
            size = adapter.num_bytes if adapter else 0
            self.num_bytes += size - version.num_bytes
            if adapter:
                self._count_tokenizer(adapter, 1)
            version.adapter, version.num_bytes, version.stand_in = adapter, size, None
            version.digest, version.loading = adapter.digest if adapter else None, False
            while version.waiters:
                version.waiters.pop(0)()
            self._settle(version)
            self._grant()

    def _settle(self, version: Version) -> None:
        """Puts a version that nothing uses where it belongs."""
        if version.users or version.adapter is None or version.loading:
            return
        if self._latest.get(version.folder) is not version:
            self._drop(version)
        elif version.folder not in self.pinned:
            self._idle.setdefault(version)

    def _drop(self, version: Version) -> None:
        adapter = version.adapter
        assert adapter is not None
        self._idle.pop(version, None)
        self.num_bytes -= version.num_bytes
        self.num_drops += 1
        self._count_tokenizer(adapter, -1)
        version.adapter, version.num_bytes = None, 0
        # A pinned folder with the same content shares its copy in the pool.
        pins = (self._latest.get(folder) for folder in self.pinned)
        if not any(pin and pin.adapter and pin.digest == adapter.digest for pin in pins):
            self.on_drop(adapter.digest)

    def _count_tokenizer(self, adapter: Adapter, change: int) -> None:
        """Adapters with equal files share one tokenizer, which counts once."""
        tokenizer = adapter.text.tokenizer
        users, size = self._tokenizers.pop(tokenizer, (0, adapter.tokenizer_bytes))
        self.num_bytes += size * (bool(users + change) - bool(users))
        if users + change:
            self._tokenizers[tokenizer] = (users + change, size)

    def _sweep(self) -> None:
        """Frees adapters whose folders are gone, which no request will come and find out."""
        while not self._closed.wait(_SWEEP_SECONDS):
            with self._lock:
                folders = list(islice(self._latest, _SWEEP_FOLDERS))
                for folder in folders:
                    self._latest.move_to_end(folder)
            for folder in folders:
                if not os.path.exists(f"{folder}/{CONFIG_FILE}"):  # noqa: PTH110
                    with self._lock:
                        self._settle(self._latest.pop(folder))
                        self._grant()


def _notify(claim: Claim) -> None:
    if claim.on_ready and not any(version.loading for version in claim.versions.values()):
        on_ready, claim.on_ready = claim.on_ready, None
        on_ready()
