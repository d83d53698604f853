"""Several callers on one engine, and what one tenant may hold of it."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from loraplex import InvalidArgumentError, LoraplexError, NotFoundError, Request
from loraplex.engine import backlog, cost_meter, loop
from loraplex.engine.sample import Sample
from loraplex.inputs.chunks import Chunk
from loraplex.inputs.request import is_long
from loraplex.runner import heads
from tests.support.engines import DEVICE, greedy, ready_on_submit, step_until


def tokens(samples):
    return [sample.token_ids for sample in samples]


def test_generate_leaves_the_updates_of_submitted_requests_to_step(tiny, engine):
    streamed, bad, aborted = greedy([5], "q-v", 3, True), greedy([-1]), greedy([6], None, 2)
    with ready_on_submit(engine):
        for request in (streamed, bad, aborted):
            engine.submit(request)
    ((own,),) = engine.generate([greedy([7], "full")])
    tiny.judge.check("full", [7], own)
    engine.abort(aborted)
    updates = engine.step(0)
    assert [u.request for u in updates] == [bad, streamed, streamed, streamed]
    assert isinstance(updates[0].error, InvalidArgumentError)
    assert updates[-1].final


def test_threads_that_generate_at_once_each_get_their_own(engine):
    def ask(token):
        try:
            return tokens(engine.generate([greedy([token], "q-v", 6), greedy([5], None, 9)])[0])
        except InvalidArgumentError as error:
            return str(error)

    prompts = [3, -1, 4, 5, -2, 6]
    with ThreadPoolExecutor(len(prompts)) as pool:
        together = list(pool.map(ask, prompts))
    assert together == [ask(token) for token in prompts]
    assert "-2" in together[4]
    assert (engine.step(0), engine.info()["kv_pages"]) == ([], 0)


def test_return_exceptions_gives_each_request_its_result_or_error(tiny, engine):
    good = greedy([5], "full")
    requests = [greedy([-1]), good, greedy([5], "nobody"), greedy([5], top_k="many"), good]
    results = engine.generate(requests, return_exceptions=True)
    kinds = [InvalidArgumentError, list, NotFoundError, InvalidArgumentError, list]
    assert [type(result) for result in results] == kinds
    tiny.judge.check("full", [5], results[1][0])


def test_generate_refuses_a_submitted_request_and_leaves_it_running(engine):
    engine.submit(request := greedy([5], None, 3))
    with pytest.raises(InvalidArgumentError, match="already in the engine"):
        engine.generate([request])
    assert step_until(engine, bool)[0].outputs


def test_aborting_a_request_of_generate_ends_the_wait_for_it(engine, monkeypatch):
    request, run = greedy([5], None, 50), loop.launch
    monkeypatch.setattr(loop, "launch", lambda *call: engine.abort(request) or run(*call))
    with pytest.raises(LoraplexError, match="aborted"):
        engine.generate([request])


@pytest.mark.parametrize(
    ("owner", "name"), [(Sample, "advance"), (heads, "choose_tokens")], ids=["reading", "sampler"]
)
def test_a_tenant_whose_tokens_prove_slow_gets_few_rows(engine, monkeypatch, owner, name):
    if DEVICE == "cuda" and owner is heads:
        pytest.skip("on a GPU the device's clock times the sampler")
    now, real = [0.0], getattr(owner, name)

    def slow(first, *rest):
        all_params = [first.prepared.params] if owner is Sample else [d.params for d in rest[0]]
        now[0] += sum(params.n > 1 for params in all_params) * 1000 * cost_meter._PLAIN_SECONDS
        return real(first, *rest)

    monkeypatch.setattr(owner, name, slow)
    monkeypatch.setattr(engine._loop._meter, "clock", lambda: now[0])
    monkeypatch.setattr(engine._loop._meter, "_row_seconds", (cost_meter._PLAIN_SECONDS,) * 2)
    heavy = greedy([5], "team/mlp", 200, True, n=16, temperature=1)
    light = greedy([5], None, 20, True, logprobs=None)
    with ready_on_submit(engine):
        engine.submit(heavy)
        for _ in range(3):
            engine.step(0)
        engine.submit(light)
    counts = Counter(update.request for _ in range(20) for update in engine.step(0))
    engine.abort(heavy)
    engine.step(0)
    share = 4 * engine._loop._scheduler.shares.costs.fixed_rows
    assert counts[light] == 20
    assert 1 <= counts[heavy] <= 20 * share / 1000 + 1
    engine._loop._scheduler.shares.note_surcharge(engine._loop._limiter.tenant_of("team/mlp"), 0)


@pytest.mark.parametrize(
    ("quota", "limit", "sampling"),
    [("_samples", 6, {"n": 4, "logprobs": None}), ("_scores", 100, {"logprobs": 9})],
)
def test_a_tenant_holds_only_so_many_samples_and_scores(
    engine, monkeypatch, quota, limit, sampling
):
    monkeypatch.setattr(getattr(engine._loop._backlog, quota), "_limit", limit)
    monkeypatch.setattr(loop, "_START_SECONDS", 1e6)
    flood = [greedy([5], "q-v", 5, **sampling) for _ in range(6)]
    other = greedy([5], "full", 5, **sampling)
    with ready_on_submit(engine):
        for request in (*flood, other):
            engine.submit(request)
    engine.step(0)
    assert {r for r, job in engine._loop._states.items() if job.samples} == {*flood[:2], other}
    engine.abort(flood.pop(3))
    updates = step_until(engine, lambda updates: len(updates) == 6)
    assert {update.request for update in updates if not update.error} == {*flood, other}


def test_an_answer_that_outgrows_its_scores_waits_and_ends_the_same(engine, monkeypatch):
    def ask():
        return greedy([5] * 300, "q-v", None, fill_context=True, n=2)

    (expected,) = engine.generate([ask()])
    monkeypatch.setattr(backlog, "_USUAL_TOKENS", 4)
    monkeypatch.setattr(engine._loop._backlog._scores, "_limit", 50)
    requests, running = [ask(), ask(), ask()], []
    with ready_on_submit(engine):
        for request in requests:
            engine.submit(request)
    updates = step_until(engine, lambda u: running.append(engine.info()["running"]) or len(u) == 3)
    assert (max(running), running[-8]) == (6, 2)
    assert [tokens(update.outputs) for update in updates] == [tokens(expected)] * 3


def test_long_text_is_told_from_short_text_and_from_pictures():
    text = "x" * 20_000
    picture = {"type": "image_url", "image_url": {"url": text}}
    long = [{"text": text}, {"input_ids": [1] * 20_000}, {"chunks": [Chunk(text)]}]
    long += [{"messages": [{"content": [{"type": "text", "text": text}]}]}]
    short = [{"text": "x"}, {"chunks": [Chunk(text, "image/png"), 7]}, {"messages": 7}]
    short += [{"messages": [{"content": [picture]}]}]
    assert [is_long(Request(**fields)) for fields in long + short] == [True] * 4 + [False] * 4
