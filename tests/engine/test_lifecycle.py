"""Requests that end early, and what that does to the others."""

import time

import pytest

from loraplex import InvalidArgumentError, UnavailableError
from tests.support.engines import check_staggered, greedy, make_engine, ready_on_submit, step_until
from tests.support.tiny import random_prompt


def test_abort_frees_pages_before_the_next_step(tiny):
    with make_engine(tiny, max_batch_tokens=16) as engine:
        request = greedy(random_prompt(100), "full", 100, n=3)
        engine.submit(request)
        step_until(engine, lambda _: engine.info()["kv_pages"])
        engine.abort(request)
        assert engine.step(0) == []
        info = engine.info()
        assert (info["kv_pages"], info["running"], info["waiting"]) == (0, 0, 0)


def test_a_request_aborted_before_it_is_prepared_never_runs(engine):
    request, steps = greedy([3], "wide"), engine.info()["steps"]
    engine.submit(request)
    engine.abort(request)
    assert [update for _ in range(5) for update in engine.step()] == []
    assert engine.info()["steps"] == steps


def test_a_deadline_ends_a_request_and_frees_its_pages(tiny, monkeypatch):
    with make_engine(tiny) as engine:
        engine.submit(greedy([3], max_tokens=300, timeout_s=99.5))
        step_until(engine, lambda _: engine.info()["kv_pages"])
        monotonic = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 99.5)
        (update,) = engine.step()
        assert isinstance(update.error, UnavailableError)
        assert "deadline of 99.5 s" in str(update.error)
        assert engine.info()["kv_pages"] == 0


def test_a_full_queue_refuses_and_then_recovers(tiny):
    with make_engine(tiny, max_queue=2, max_batch_tokens=1) as engine, ready_on_submit(engine):
        for count in (1, 2, 3):
            engine.submit(greedy([3], max_tokens=50))
            step_until(
                engine, lambda _, n=count: engine.info()["waiting"] + engine.info()["running"] == n
            )
        with pytest.raises(UnavailableError, match="2 requests are waiting"):
            engine.submit(greedy([3]))
        step_until(engine, lambda updates: len(updates) == 3)
        check_staggered(engine, tiny.judge, [greedy([3])])


def test_a_burst_cannot_pass_the_queues_bound_but_generate_feeds_it_in(tiny):
    with make_engine(tiny, max_queue=2) as engine:
        assert len(engine.generate([greedy([3]) for _ in range(9)])) == 9
        engine.step(0)
        engine.submit(greedy([3]))
        engine.submit(greedy([3]))
        with pytest.raises(UnavailableError):
            engine.submit(greedy([3]))


def test_a_request_can_be_tried_again_after_its_neighbour_failed(tiny, engine):
    good = greedy([3], max_tokens=200)
    with pytest.raises(InvalidArgumentError):
        engine.generate([good, greedy([-1])])
    tiny.judge.check(None, [3], engine.generate([good])[0][0])


def test_only_what_cannot_fit_the_empty_pool_is_refused(tiny):
    with make_engine(tiny, memory="24KiB") as engine:
        assert engine.info()["pages"] == 4
        check_staggered(engine, tiny.judge, [greedy(random_prompt(60), max_tokens=5)])
        with pytest.raises(InvalidArgumentError, match="whole pool is 24 KiB"):
            engine.generate([greedy(random_prompt(60), max_tokens=6)])
        with pytest.raises(InvalidArgumentError, match=r"with adapter 'full'.*raise --memory"):
            engine.generate([greedy([3], "full")])


def test_a_failed_step_ends_its_requests_and_the_engine_goes_on(tiny, engine, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    with monkeypatch.context() as patch:
        patch.setattr("loraplex.kernels.tiling.TiledAdapter.place", fail)
        engine.submit(greedy([3], "team/mlp", n=2))
        (update,) = step_until(engine, bool)
    assert (update.final, str(update.error)) == (True, "MemoryError: no room")
    check_staggered(engine, tiny.judge, [greedy([3], "team/mlp")])
