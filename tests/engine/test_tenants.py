"""Shares go to tenants first, and then to each tenant's adapters."""

import time
from collections import Counter

import pytest

from loraplex import Engine, Request, Settings

MANY = ["full", "wide", "team/mlp"]


def first_to_end(tiny, requests, count):
    settings = Settings(str(tiny.model), str(tiny.adapters), max_running=4, pin=[*MANY, "q-v"])
    with Engine(settings) as engine:
        for request in requests:
            engine.submit(request)
        loop = engine._loop
        deadline = time.monotonic() + 60
        while len(loop._scheduler.held) < len(requests):  # so that none has a head start
            loop._read_inbox(0.01)
            loop._start_samples()
            assert time.monotonic() < deadline
        ended = []
        while len(ended) < count:
            ended += [update.request for update in engine.step()]
        return ended[:count]


def ask(adapter, tenant, weight=1.0):
    sampling = {"max_tokens": 8, "ignore_eos": True, "temperature": 0}
    return Request(
        input_ids=[5], adapter=adapter, sampling=sampling, tenant=tenant, tenant_weight=weight
    )


@pytest.mark.parametrize(
    ("is_named", "weight", "share"), [(False, 1, 0.25), (True, 1, 0.5), (True, 3, 0.75)]
)
def test_more_adapters_buy_a_tenant_no_more(tiny, is_named, weight, share):
    requests = [ask(name, "big" if is_named else None) for name in MANY for _ in range(40)]
    requests += [ask("q-v", "small" if is_named else None, weight) for _ in range(60)]
    counts = Counter(request.adapter for request in first_to_end(tiny, requests, 48))
    assert counts["q-v"] / 48 == pytest.approx(share, abs=0.09)
    assert max(counts[name] for name in MANY) - min(counts[name] for name in MANY) <= 2
