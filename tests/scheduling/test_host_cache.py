"""Who gets room in the host cache, with adapters that are only a size."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from loraplex.adapters.cache import host_cache
from loraplex.adapters.cache.entries import CacheEntry
from loraplex.adapters.cache.host_cache import HostCache, Lease


class Cache:
    """An adapter's name ends in its size. Reads finish before `ask` or `release` returns."""

    def __init__(self, capacity):
        self.reads, self.ready = [], set()
        loaders = SimpleNamespace(submit=lambda *call: self.reads.append(call))
        self.store = HostCache(
            SimpleNamespace(max_bytes=1000), loaders, capacity, lambda digest: None
        )

    def ask(self, *names, is_brief=True):
        lease = Lease(is_brief=is_brief)
        self.store.acquire(lease, [*map(Path, names)], lambda: self.ready.add(lease))
        self.release()
        return lease

    def release(self, *leases):
        for lease in leases:
            self.store.release(lease)
        while self.reads:
            load, entry = self.reads.pop(0)
            load(entry)


@pytest.fixture(autouse=True)
def no_files(monkeypatch):
    def stamp(folder):
        return SimpleNamespace(weights_bytes=int(folder.name.partition("-")[2]))

    def read(entry, _):
        entry.trusted, size = True, entry.stamp.weights_bytes
        text = SimpleNamespace(tokenizer=None)
        return SimpleNamespace(num_bytes=size, tokenizer_bytes=0, digest=entry.folder, text=text)

    monkeypatch.setattr(host_cache.Stamp, "of", stamp)
    monkeypatch.setattr(CacheEntry, "read", read)
    monkeypatch.setattr(HostCache, "_sweep", lambda _: None)


def test_warm_pinned_and_small_adapters_pass_one_that_waits_for_room():
    cache = Cache(100)
    cache.store.pin([Path("pin-5")])
    cache.release(cache.ask("pin-5"), cache.ask("warm-5"))
    long = [cache.ask(f"long{number}-20") for number in range(5)]
    assert [lease in cache.ready for lease in long] == [True] * 4 + [False]
    for name in ("pin-5", "warm-5", "long0-20", "cold-5"):
        short = cache.ask(name)
        assert short in cache.ready
        cache.release(short)
    assert (cache.store.num_drops, cache.store.num_bytes) == (0, 95)
    cache.release(long[0])
    assert long[4] in cache.ready


def test_long_requests_leave_room_for_a_brief_one_even_if_it_is_cold():
    cache = Cache(100)
    cache.release(cache.ask("warm-20"))
    long = [cache.ask(f"long{number}-20", is_brief=False) for number in range(5)]
    assert [lease in cache.ready for lease in long] == [True] * 4 + [False]
    assert cache.store.num_drops == 0
    assert cache.ask("cold-20") in cache.ready
    assert cache.store.num_bytes == 100


def test_a_busy_adapter_is_drained_for_the_first_in_line_and_no_other_is():
    cache = Cache(100)
    busy = cache.ask("busy-60")
    cache.release(cache.ask("warm-10"))
    cold = cache.ask("cold-60")
    overtaker = cache.ask("busy-60")
    assert overtaker in cache.ready
    cache.release(busy)
    late, warm, small = map(cache.ask, ("busy-60", "warm-10", "small-10"))
    assert [lease in cache.ready for lease in (cold, late, warm, small)] == [0, 0, 1, 0]
    cache.release(overtaker)
    assert cold in cache.ready
    cache.release(cold)
    assert {late, small} <= cache.ready


def test_a_drained_adapter_opens_again_when_the_first_in_line_leaves():
    cache = Cache(100)
    busy, cold, _ = map(cache.ask, ("busy-60", "cold-60", "other-60"))
    cache.ask("busy-60")
    cache.release(busy)
    assert (late := cache.ask("busy-60")) not in cache.ready
    cache.release(cold)
    assert late in cache.ready


def test_claims_on_one_cold_adapter_go_in_together():
    cache = Cache(100)
    busy, first, other, second = map(cache.ask, ("busy-60", "a-60", "b-60", "a-60"))
    cache.release(busy)
    assert [lease in cache.ready for lease in (first, other, second)] == [True, False, True]


def test_an_adapter_too_large_for_the_cache_is_not_kept_out_by_steady_traffic():
    cache = Cache(100)
    cache.store.pin([Path("pin-5")])
    cache.ask("pin-5")
    leases, huge = [cache.ask("a-5")], cache.ask("huge-200")
    for name in ["b-5", "a-5"] * 2:
        leases.append(cache.ask(name))
        cache.release(leases.pop(0))
    assert huge in cache.ready


def test_an_adapter_in_steady_use_outlasts_a_sweep_of_others():
    cache = Cache(100)
    for name in ["hot-30"] * 3 + [f"once{number}-30" for number in range(20)] + ["hot-30"]:
        cache.release(cache.ask(name))
    assert cache.store.num_loads == 21


def test_old_uses_fade():
    cache = Cache(100)
    for name in ["was-40"] * 50 + ["a-40", "b-40"] * 300:
        cache.release(cache.ask(name))
    before = cache.store.num_loads
    for name in ["a-40", "b-40"] * 10:
        cache.release(cache.ask(name))
    assert cache.store.num_loads == before


def test_an_idle_adapter_in_the_pool_takes_no_room_until_it_is_used_or_leaves():
    cache, adapters = Cache(100), {}
    for name in ("hot-60", "hot-60", "once-60", "late-60"):
        lease = cache.ask(name)
        adapters[name] = lease.entries[Path(name)].adapter
        cache.store.lend(adapters[name], 59)
        assert cache.store.num_bytes >= 60
        cache.release(lease)
    assert (cache.store.num_bytes, cache.store.num_loads, cache.store.num_drops) == (3, 3, 0)
    assert [cache.store.take_back(adapters[name]) for name in ("hot-60", "once-60")] == [1, 0]
    assert cache.store.num_bytes == 61
