"""The bounded host cache between the disk and the pool."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from loraplex.adapters.cache.entries import CacheEntry
from loraplex.adapters.cache.leases import Lease, LeaseQueue
from loraplex.adapters.peft.files import Stamp
from loraplex.adapters.peft.reader import Adapter, AdapterReader
from loraplex.registry.files import CONFIG_FILE

_SWEEP_SECONDS, _SWEEP_FOLDERS = 0.5, 256
# A use counts half as much after this many more leases. Eviction looks at so many idle adapters.
_HALF_LIFE, _CANDIDATES = 512, 64


class HostCache:
    """Safe to call from any thread.

    A lease is granted as soon as the cache has room for it, which prefetches for waiting requests.
    Those that find no room wait in order, and later ones overtake them. Once only overtakers keep
    the first from its room, just enough adapters take no new leases until it has that room. So a
    cold adapter's wait is bounded however busy the others are.

    `on_drop` gets the digest of each adapter that leaves. Both kinds of callback run under the
    lock: keep them short.
    """

    def __init__(
        self,
        reader: AdapterReader,
        loaders: Executor,
        capacity: int,
        on_drop: Callable[[str], None],
    ) -> None:
        self.reader = reader
        self.capacity = capacity
        self.pinned: frozenset[Path] = frozenset()
        self._on_drop = on_drop
        self.num_bytes = self.num_loads = self.num_drops = 0
        self._loaders = loaders
        self._lock = threading.Lock()
        self._latest: OrderedDict[Path, CacheEntry] = OrderedDict()  # least lately swept first
        # Least lately used first, each with the most bytes that dropping it can free.
        self._idle: OrderedDict[CacheEntry, int] = OrderedDict()
        self._idle_bytes = self._num_leases = 0
        self._owners: dict[int, CacheEntry] = {}  # by the id of their adapter
        self._tokenizers: dict[object, tuple[int, int]] = {}  # users, and bytes
        self._queue = LeaseQueue()
        self._draining: set[Path] = set()  # to make room for the head of the queue
        self._closed = threading.Event()
        threading.Thread(target=self._sweep, name="loraplex-sweeper", daemon=True).start()

    def acquire(
        self, lease: Lease, folders: Collection[Path], on_ready: Callable[[], None]
    ) -> None:
        """Calls `on_ready` once none of `lease.entries` is loading, unless released first."""
        lease.stamps = {folder: Stamp.of(folder) for folder in folders}
        with self._lock:
            if not lease.released:
                lease.on_ready = on_ready
                self._queue.push(lease)
                self._grant([lease])

    def release(self, lease: Lease) -> None:
        with self._lock:
            entries, lease.entries = lease.entries, {}
            lease.released, lease.on_ready, lease.holds = True, None, ()
            reopened = self._dequeue(lease)
            self._queue.holders.pop(lease, None)
            for entry in entries.values():
                entry.users -= 1
                self._settle(entry)
            self._grant(self._queue.waiting_for(reopened))

    def pin(self, folders: Collection[Path]) -> None:
        """Keeps those adapters from eviction. Call it while a lease holds them."""
        self.pinned = self.pinned.union(folders)

    def unpin(self, folder: Path) -> None:
        """Also drops it once it is idle, since its copy in the pool is pinned too."""
        with self._lock:
            self.pinned -= {folder}
            self._forget(folder)

    def lend(self, adapter: Adapter, num_bytes: int) -> None:
        """That much of an adapter in use has moved into the pool."""
        with self._lock:
            if entry := self._owners.get(id(adapter)):
                entry.pooled_bytes = num_bytes

    def take_back(self, adapter: Adapter) -> bool:
        """It is leaving the pool. Returns False if it is not worth its room, and is dropped."""
        with self._lock:
            if (entry := self._owners.get(id(adapter))) is None:
                return True  # it may yet stand in for a version that is being read
            if entry.uncounted and self.num_bytes + entry.uncounted > self.capacity:
                other = self._coldest([entry])
                if other is None or other.uncounted or other.heat > entry.heat:
                    self._drop(entry)
                    return False
            self._wake(entry)
            entry.pooled_bytes = 0
            self._evict(self.capacity)
            self._settle(entry)
            return True

    def latest(self, folder: Path) -> CacheEntry | None:
        return self._latest.get(folder)

    def close(self) -> None:
        self._closed.set()
        self._loaders.shutdown(wait=False, cancel_futures=True)

    def _grant(self, overtakers: Collection[Lease] = ()) -> None:
        """Grants from the head of the queue, and then whichever of the `overtakers` can pass."""
        if self._closed.is_set():
            return
        opened: set[Path] = set()  # folders whose waiting leases may now need no room
        while (head := self._queue.head) and self._make_room(head):
            opened |= self._give(head)
        if head and not self._draining and self._queue.is_head_overdue:
            self._draining = self._choose_to_drain(self._with_margin(head, self._need(head)))
        for lease in [*overtakers, *self._queue.waiting_for(opened)]:
            is_waiting = lease.on_ready and not lease.entries
            if is_waiting and self._may_overtake(lease) and self._make_room(lease):
                self._give(lease)
        self._evict(self.capacity)

    def _may_overtake(self, lease: Lease) -> bool:
        if not self._draining:
            return True
        return self._draining.isdisjoint(lease.stamps) and not self._need(lease)

    def _choose_to_drain(self, need: int) -> set[Path]:
        """The largest adapters in use, so that the fewest have to wait."""
        held = {v for lease in self._queue.holders for v in lease.entries.values()}
        short, chosen = self.num_bytes + need - self.capacity, set()
        for entry in sorted(held, key=lambda entry: -entry.num_bytes):
            if short > 0 and entry.folder not in self.pinned:
                chosen.add(entry.folder)
                short -= entry.num_bytes
        # If those are not enough, the head can only run alone.
        return chosen if short <= 0 else chosen | {entry.folder for entry in self._idle}

    def _need(self, lease: Lease) -> int:
        found = ((self._find(folder, stamp), stamp) for folder, stamp in lease.stamps.items())
        return sum(entry.uncounted if entry else self._guess(stamp) for entry, stamp in found)

    def _with_margin(self, lease: Lease, need: int) -> int:
        """Long requests leave room for one more adapter, so that brief ones never wait for them."""
        return need if lease.is_brief else need + min(need, self.capacity // 4)

    def _make_room(self, lease: Lease) -> bool:
        """Evicts nothing unless that can be enough, so a lease that must wait cools no adapter."""
        if not (need := self._need(lease)):
            return True
        own = {self._find(folder, stamp) for folder, stamp in lease.stamps.items()}
        spare = self._idle_bytes - sum(self._idle.get(entry, 0) for entry in own if entry)
        # A lone request may pass the bound, or an adapter that large could never run.
        is_alone = not self._queue.holders
        if not is_alone and self.num_bytes - spare + self._with_margin(lease, need) > self.capacity:
            return False
        self._evict(self.capacity - need, sparing=own)
        return is_alone or self.num_bytes + need <= self.capacity

    def _give(self, lease: Lease) -> set[Path]:
        """Returns the folders that it began to read, or that take leases again."""
        if any(folder not in self.pinned for folder in lease.stamps):
            self._queue.note_holder(lease)
        opened = self._dequeue(lease)
        for folder, stamp in lease.stamps.items():
            if (entry := self._find(folder, stamp)) is None:
                entry = self._start(folder, stamp)
                opened.add(folder)
            lease.entries[folder] = entry
            self._wake(entry)
            entry.users += 1
            self._num_leases += 1
            entry.heat = float(np.logaddexp2(entry.heat, self._num_leases / _HALF_LIFE))
            if entry.loading:
                entry.waiters.append(partial(_notify, lease))
        _notify(lease)
        return opened

    def _wake(self, entry: CacheEntry) -> None:
        self._idle_bytes -= self._idle.pop(entry, 0)
        self.num_bytes, entry.uncounted = self.num_bytes + entry.uncounted, 0

    def _dequeue(self, lease: Lease) -> set[Path]:
        """Returns the folders that were being drained for it."""
        drained: set[Path] = set()
        if lease is self._queue.head:
            drained, self._draining = self._draining, set()
        self._queue.remove(lease)
        return drained

    def _guess(self, stamp: Stamp) -> int:
        """Nothing for a file that will be refused unread, or it would empty the cache."""
        return stamp.weights_bytes if stamp.weights_bytes <= self.reader.max_bytes else 0

    def _evict(self, limit: int, sparing: Collection[CacheEntry | None] = ()) -> None:
        while self.num_bytes > limit:
            if (coldest := self._coldest(sparing)) is None:
                return
            self._drop(coldest)

    def _coldest(self, sparing: Collection[CacheEntry | None]) -> CacheEntry | None:
        """Of those used least lately. One in the pool goes last, since that frees little here."""
        oldest = islice((entry for entry in self._idle if entry not in sparing), _CANDIDATES)
        return min(oldest, key=lambda entry: (bool(entry.uncounted), entry.heat), default=None)

    def _find(self, folder: Path, stamp: Stamp) -> CacheEntry | None:
        entry = self._latest.get(folder)
        return entry if entry and entry.serves(stamp) else None

    def _start(self, folder: Path, stamp: Stamp) -> CacheEntry:
        entry = CacheEntry(folder, stamp, self._guess(stamp))
        old, self._latest[folder] = self._latest.get(folder), entry
        if old is not None:
            entry.stand_in, entry.digest = old.adapter or old.stand_in, old.digest
            entry.heat = old.heat
            self._settle(old)
        self.num_bytes += entry.num_bytes
        self.num_loads += 1
        self._loaders.submit(self._load, entry)
        return entry

    def _load(self, entry: CacheEntry) -> None:
        adapter = entry.read(self.reader)
        with self._lock:
            size = adapter.num_bytes if adapter else 0
            self.num_bytes += size - entry.num_bytes
            if adapter:
                self._count_tokenizer(adapter, 1)
                self._owners[id(adapter)] = entry
            entry.adapter, entry.num_bytes, entry.stand_in = adapter, size, None
            entry.digest, entry.loading = adapter.digest if adapter else None, False
            while entry.waiters:
                entry.waiters.pop(0)()
            self._settle(entry)
            self._grant()

    def _settle(self, entry: CacheEntry) -> None:
        """If nothing uses the entry, drops it or, if it is current, makes it evictable."""
        if entry.users or entry.adapter is None or entry.loading:
            return
        if self._latest.get(entry.folder) is not entry:
            self._drop(entry)
        elif entry.folder not in self.pinned and entry not in self._idle:
            entry.uncounted = entry.pooled_bytes
            self.num_bytes -= entry.uncounted
            self._idle[entry] = entry.num_bytes - entry.uncounted + entry.adapter.tokenizer_bytes
            self._idle_bytes += self._idle[entry]

    def _drop(self, entry: CacheEntry) -> None:
        adapter = entry.adapter
        assert adapter is not None
        self._wake(entry)
        if self._owners.get(id(adapter)) is entry:
            del self._owners[id(adapter)]
        self.num_bytes -= entry.num_bytes
        self.num_drops += 1
        self._count_tokenizer(adapter, -1)
        entry.adapter, entry.num_bytes = None, 0
        # A pinned folder with the same content shares its copy in the pool.
        pins = (self._latest.get(folder) for folder in self.pinned)
        if not any(pin and pin.adapter and pin.digest == adapter.digest for pin in pins):
            self._on_drop(adapter.digest)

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
                        self._forget(folder)

    def _forget(self, folder: Path) -> None:
        if entry := self._latest.pop(folder, None):
            self._settle(entry)
            self._grant()


def _notify(lease: Lease) -> None:
    if lease.on_ready and not any(entry.loading for entry in lease.entries.values()):
        on_ready, lease.on_ready = lease.on_ready, None
        on_ready()
