"""The GPU's shortcuts change no answer, and save what they are meant to."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
from triton.runtime import KernelInterface

from loraplex.engine import loop, run_ahead
from loraplex.kernels import batching
from loraplex.kernels.batching import Run
from loraplex.kernels.tiling import tile_adapter
from loraplex.layers.adaptation import Adaptation, Feature
from loraplex.runner.graph_cache import Captured, GraphCache
from loraplex.runner.model_runner import ModelRunner
from loraplex.runner.step import LaunchedStep
from tests.support.engines import (
    check_staggered,
    greedy,
    load_on_meta,
    make_engine,
    ready_on_submit,
    run_staggered,
    step_until,
)
from tests.support.tiny import random_prompt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def running_ahead(engine):
    engine._loop._ahead.turn_on()
    assert engine._loop._ahead.is_on
    return engine


def test_joined_lora_has_half_the_launches(tiny, monkeypatch):
    launches = Counter()

    def launcher(kernel, grid):
        return lambda *_, **__: launches.update([kernel.fn.__name__])

    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    rank, _ = load_on_meta(tiny.model)
    empty = tile_adapter({}, len(rank.spec.targets), rank.pool.page)
    adapter = Adaptation(empty, Feature.PROJECTIONS, rank.spec.vocab_size).place(rank.pool, [])

    def count(adapter, joins):
        launches.clear()
        rank.kernels.joins_lora = joins
        ModelRunner(rank).run([Run([5], 0, [0], adapter)], [], None)
        return launches.total()

    base, layers = count(None, False), 2
    assert [count(adapter, joins) - base for joins in (False, True)] == [8 * layers, 4 * layers]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", ["lora-bias", "q-v", None]),
        *(
            pytest.param(family, ["full", "team/mlp"], marks=pytest.mark.sweep)
            for family in ("llama", "gemma3", "gpt2", "phi3")
        ),
    ],
)
def test_joined_lora_equals_peft(variants, family, names):
    tiny = variants(family, [name for name in names if name == "lora-bias"])
    with make_engine(tiny, kernels="triton") as engine:
        engine._loop._runner.rank.kernels.joins_lora = True
        check_staggered(engine, tiny.judge, [greedy([7], name, 2) for name in names], 0)


@pytest.mark.parametrize(("family", "memory"), [("llama", "130KiB"), ("gemma3", "8MiB")])
def test_running_ahead_changes_no_answer(zoo, family, memory):
    keys = [{}, {"temperature": 1, "seed": 3, "n": 2}, {"min_tokens": 9}, {"prompt_logprobs": 0}]
    keys += [{"stop_token_ids": list(range(3, 40))}, {"repetition_penalty": 2}]
    requests = [
        greedy(random_prompt(5 + 9 * i), (None, "q-v")[i % 2], 90 - 15 * i, **own)
        for i, own in enumerate(keys)
    ]
    answers = []
    for prepare in (lambda engine: engine, running_ahead):
        with make_engine(zoo[family], memory=memory, kernels="cpu") as engine:
            with ready_on_submit(prepare(engine)):
                answers.append([own.outputs for own in run_staggered(engine, requests, 4)])
            info = engine.info()
    assert answers[0] == answers[1]
    assert engine._loop._ahead.num_used > 20
    assert (info["kv_pages"], info["preemptions"] > 0) == (0, family == "llama")


def test_the_next_step_is_queued_before_this_one_is_read(tiny, monkeypatch):
    events, launch, collect = [], loop.launch, LaunchedStep.collect
    with make_engine(tiny) as engine:
        running_ahead(engine)
        for module in (loop, run_ahead):
            monkeypatch.setattr(module, "launch", lambda *x: (events.append("L"), launch(*x))[1])
        monkeypatch.setattr(LaunchedStep, "collect", lambda own: (events.append("c"), collect(own)))
        check_staggered(engine, tiny.judge, [greedy([5, 6], "full", 6)])
    assert "".join(events) == "Lc" + "L" + "Lc" * 4 + "c"


def test_an_abort_or_a_failed_step_while_running_ahead_harms_no_other(tiny):
    kept, aborted = (greedy(random_prompt(n), "full", 30) for n in (9, 14))
    with make_engine(tiny) as engine, ready_on_submit(running_ahead(engine)):
        for request in (kept, aborted):
            engine.submit(request)
        step_until(engine, lambda _: engine._loop._ahead.num_used > 2)
        faults, collect = [RuntimeError("a fault")], LaunchedStep.collect

        def fail_once(step):
            if faults:
                raise faults.pop()
            collect(step)

        with mock.patch.object(LaunchedStep, "collect", fail_once):
            assert engine.step() == faults == []
        engine.abort(aborted)
        engine.submit(late := replace(aborted, input_ids=[9, 8]))
        for update in step_until(engine, lambda updates: len(updates) == 2):
            assert update.request in (kept, late)
            tiny.judge.check("full", update.request.input_ids, update.outputs[0])


def test_running_ahead_stays_off_if_it_changes_a_result(tiny, monkeypatch, caplog):
    with make_engine(tiny) as engine:
        monkeypatch.setattr(batching.torch, "stack", lambda tokens: tokens[0][None] // 2)
        engine._loop._ahead.turn_on()
    assert not engine._loop._ahead.is_on
    assert "run-ahead is off" in caplog.text


def test_graphs_are_evicted_by_their_bytes_and_their_last_use():
    cache, graphs = GraphCache(100), [mock.Mock() for _ in range(5)]
    for shape in range(3):
        cache.put(shape, Captured(graphs[shape], None, 30))
    assert cache.get(0).graph is graphs[0]
    cache.put(3, Captured(graphs[3], None, 30))
    assert [graph.reset.called for graph in graphs[:4]] == [False, True, False, False]
    cache.put(4, Captured(graphs[4], None, 500))
    assert (len(cache), cache.get(0), graphs[4].reset.called) == (1, None, False)
