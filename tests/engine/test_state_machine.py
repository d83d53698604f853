"""Random moves on a real engine with a tiny pool and host cache, checked after each one."""

import functools
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from loraplex import UnavailableError
from loraplex.adapters.peft import files
from loraplex.registry.files import CONFIG_FILE, WEIGHTS_FILES
from tests.support.engines import greedy, make_engine, step_until
from tests.support.tiny import Tiny, random_prompt

hypothesis = pytest.importorskip("hypothesis")  # `make gpu-check` runs with nothing installed

from hypothesis import stateful, strategies  # noqa: E402

NAMES, SOURCES = ["a", "b", "c"], ["full", "q-v", "team/mlp", "wide"]
STEM = random_prompt(60)


class Moves(stateful.RuleBasedStateMachine):
    def __init__(self, tiny, seen):
        super().__init__()
        self.tiny, self.seen, self.home = tiny, seen, Path(tempfile.mkdtemp())
        self.linked, self.open = {}, {}  # each name's source; each request's possible sources
        for name, source in zip(NAMES, SOURCES, strict=False):
            self.replace(name, source)
        settings = {"memory": "300KiB", "host_cache": "300KiB", "max_batch_tokens": 24}
        self.engine = make_engine(Tiny(tiny.model, self.home), max_queue=8, **settings)
        self.scheduler, self.cache = (
            self.engine._loop._scheduler,
            self.engine._loop._intake.adapters.cache,
        )

    @stateful.rule(
        name=strategies.sampled_from([None, *NAMES]),
        length=strategies.integers(1, 60),
        tokens=strategies.integers(1, 40),
        n=strategies.integers(1, 4),
    )
    def submit(self, name, length, tokens, n):
        request = greedy(STEM[:length], name, tokens, n=n)
        try:
            self.engine.submit(request)
        except UnavailableError:
            return
        self.open[request] = {self.linked.get(name)}

    @stateful.rule(count=strategies.integers(1, 12))
    def step(self, count):
        for _ in range(count):
            self.take(self.engine.step(0.002))
            self.every_page_has_one_use()

    @stateful.precondition(lambda self: self.open)
    @stateful.rule(index=strategies.integers(0, 20))
    def cancel(self, index):
        request = [*self.open][index % len(self.open)]
        self.engine.abort(request)
        del self.open[request]

    @stateful.rule(name=strategies.sampled_from(NAMES), source=strategies.sampled_from(SOURCES))
    def replace(self, name, source):
        (self.home / ".new").symlink_to(self.tiny.adapters / source)
        (self.home / ".new").replace(self.home / name)
        self.linked[name] = source
        for request, sources in self.open.items():
            if request.adapter == name:
                sources.add(source)

    @stateful.rule()
    def evict(self):
        with self.cache._lock:
            self.cache._evict(0)

    @stateful.invariant()
    def every_page_has_one_use(self):
        pages, running = self.scheduler.pages, self.scheduler.running
        holders = Counter(page for sequence in running for page in sequence.pages)
        adapters = [page for resident in pages._resident.values() for page in resident.pages]
        uses = [*pages._free, *pages._idle_kv, *holders, *adapters]
        assert sorted(uses) == list(range(pages.num_pages))
        assert all(shared.users == holders[page] for page, shared in pages._shared.items())
        assert all(page in pages._shared for page, count in holders.items() if count > 1)
        assert all(pages._shared[page].key == key for key, page in pages._by_key.items())
        users = Counter(need.digest for sequence in running for need in sequence.adapters)
        assert users == Counter({digest: r.users for digest, r in pages._resident.items()})

    @stateful.invariant()
    def the_host_cache_counts_what_it_holds(self):
        with self.cache._lock:
            jobs = self.engine._loop._states.values()
            held = {
                *self.cache._latest.values(),
                *(v for j in jobs for v in j.lease.entries.values()),
            }
            assert sum(own.num_bytes - own.uncounted for own in held) <= self.cache.num_bytes
            assert all(v.adapter and not v.users for v in self.cache._idle)
            assert self.cache.num_bytes <= self.cache.capacity or not self.cache._idle

    def take(self, updates):
        for update in updates:
            sources = self.open.pop(update.request)  # which also shows that it ends only once
            if update.error:
                assert "the queue is full" in str(update.error)
                continue
            output = update.outputs[-1]
            (source,) = [
                s for s in sources if digest_of(self.tiny.adapters, s) == output.adapter_digest
            ]
            self.tiny.judge.check(source, update.request.input_ids, output)
            self.seen.update(answers=1, hits=output.num_cached_tokens)

    def teardown(self):
        with self.engine:
            self.take(step_until(self.engine, lambda updates: len(updates) == len(self.open)))
            self.engine.step(0)
            info = self.engine.info()
            assert (info["kv_pages"], info["running"], info["waiting"]) == (0, 0, 0)
            assert not self.scheduler.waiting.served
            self.seen.update({key: info[key] for key in ("preemptions", "pool_evictions")})
            step_until(self.engine, lambda _: self.evict() or self.cache.num_bytes == 0)
        shutil.rmtree(self.home)


@functools.cache
def digest_of(adapters, source):
    if source is None:
        return ""
    config, weights = (
        (adapters / source / x).read_bytes() for x in (CONFIG_FILE, WEIGHTS_FILES[0])
    )
    return files.content_digest({CONFIG_FILE: config, "weights": weights})


@pytest.mark.slow
def test_random_moves_keep_the_invariants(tiny, settle):
    settle()  # fresh files would count as a copy in progress
    seen = Counter()
    settings = hypothesis.settings(
        max_examples=25,
        stateful_step_count=40,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # with threads, a failure need not repeat
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(lambda: Moves(tiny, seen), settings=settings)
    assert all(seen[key] for key in ("answers", "hits", "pool_evictions")), seen
