"""The bounded host cache between the disk and the pool."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from functools import partial
from itertools import islice
from pathlib import Path

from loraplex.adapters.claims import Claim, ClaimQueue
from loraplex.adapters.files import CONFIG_FILE, Stamp
from loraplex.adapters.reader import Adapter, AdapterReader
from loraplex.adapters.versions import Version

_SWEEP_SECONDS, _SWEEP_FOLDERS = 0.5, 256


class AdapterStore:
    """Safe to call from any thread.

    A claim is granted as soon as the cache has room for it, which prefetches for waiting requests.
    Those that find no room wait in order, and later ones overtake them. Once only overtakers keep
    the first from its room, just enough adapters take no new claims until it has that room. So a
    cold adapter's wait is bounded however busy the others are.

    `on_drop` gets the digest of each adapter that leaves. Both kinds of callback run under the
    lock: keep them short.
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
        # Least lately used first, each with the most bytes that dropping it can free.
        self._idle: OrderedDict[Version, int] = OrderedDict()
        self._idle_bytes = 0
        self._tokenizers: dict[object, tuple[int, int]] = {}  # users, and bytes
        self._queue = ClaimQueue()
        self._draining: set[Path] = set()  # to make room for the head of the queue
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
                self._queue.push(claim)
                self._grant([claim])

    def release(self, claim: Claim) -> None:
        with self._lock:
            versions, claim.versions, claim.released, claim.on_ready = (
                claim.versions,
                {},
                True,
                None,
            )
            reopened = self._dequeue(claim)
            self._queue.holders.pop(claim, None)
            for version in versions.values():
                version.users -= 1
                self._settle(version)
            self._grant(self._queue.waiting_for(reopened))

    def latest(self, folder: Path) -> Version | None:
        return self._latest.get(folder)

    def close(self) -> None:
        self._closed.set()
        self._loaders.shutdown(wait=False, cancel_futures=True)

    def _grant(self, overtakers: Collection[Claim] = ()) -> None:
        """Grants from the head of the queue, and then whichever of the `overtakers` can pass."""
        if self._closed.is_set():
            return
        opened: set[Path] = set()  # folders whose waiting claims may now need no room
        while (head := self._queue.head) and self._make_room(head):
            opened |= self._give(head)
        if head and not self._draining and self._queue.is_head_overdue:
            self._draining = self._choose_to_drain(self._with_margin(head, self._need(head)))
        for claim in [*overtakers, *self._queue.waiting_for(opened)]:
            is_waiting = claim.on_ready and not claim.versions
            if is_waiting and self._may_overtake(claim) and self._make_room(claim):
                self._give(claim)
        self._evict(self.capacity)

    def _may_overtake(self, claim: Claim) -> bool:
        if not self._draining:
            return True
        return self._draining.isdisjoint(claim.stamps) and not self._need(claim)

    def _choose_to_drain(self, need: int) -> set[Path]:
        """The largest adapters in use, so that the fewest have to wait."""
        held = {v for claim in self._queue.holders for v in claim.versions.values()}
        short, chosen = self.num_bytes + need - self.capacity, set()
        for version in sorted(held, key=lambda version: -version.num_bytes):
            if short > 0 and version.folder not in self.pinned:
                chosen.add(version.folder)
                short -= version.num_bytes
        # If those are not enough, the head can only run alone.
        return chosen if short <= 0 else chosen | {version.folder for version in self._idle}

    def _need(self, claim: Claim) -> int:
        return sum(self._guess(s) for f, s in claim.stamps.items() if self._find(f, s) is None)

    def _with_margin(self, claim: Claim, need: int) -> int:
        """Long requests leave room for one more adapter, so that brief ones never wait for them."""
        return need if claim.is_brief else need + min(need, self.capacity // 4)

    def _make_room(self, claim: Claim) -> bool:
        """Evicts nothing unless that can be enough, so a claim that must wait cools no adapter."""
        if not (need := self._need(claim)):
            return True
        own = {self._find(folder, stamp) for folder, stamp in claim.stamps.items()}
        spare = self._idle_bytes - sum(self._idle.get(version, 0) for version in own if version)
        # A lone request may pass the bound, or an adapter that large could never run.
        is_alone = not self._queue.holders
        if not is_alone and self.num_bytes - spare + self._with_margin(claim, need) > self.capacity:
            return False
        self._evict(self.capacity - need, sparing=own)
        return is_alone or self.num_bytes + need <= self.capacity

    def _give(self, claim: Claim) -> set[Path]:
        """Returns the folders that it began to read, or that take claims again."""
        if any(folder not in self.pinned for folder in claim.stamps):
            self._queue.note_holder(claim)
        opened = self._dequeue(claim)
        for folder, stamp in claim.stamps.items():
            if (version := self._find(folder, stamp)) is None:
                version = self._start(folder, stamp)
                opened.add(folder)
            claim.versions[folder] = version
            self._idle_bytes -= self._idle.pop(version, 0)
            version.users += 1
            if version.loading:
                version.waiters.append(partial(_notify, claim))
        _notify(claim)
        return opened

    def _dequeue(self, claim: Claim) -> set[Path]:
        """Returns the folders that were being drained for it."""
        drained: set[Path] = set()
        if claim is self._queue.head:
            drained, self._draining = self._draining, set()
        self._queue.remove(claim)
        return drained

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
        elif version.folder not in self.pinned and version not in self._idle:
            self._idle[version] = version.num_bytes + version.adapter.tokenizer_bytes
            self._idle_bytes += self._idle[version]

    def _drop(self, version: Version) -> None:
        adapter = version.adapter
        assert adapter is not None
        self._idle_bytes -= self._idle.pop(version, 0)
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
