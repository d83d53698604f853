"""One request's fault, or one tenant's bad file, costs no other."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from loraplex import InvalidArgumentError, Request
from loraplex.engine.step_faults import run_isolating_faults
from loraplex.runner.model_runner import ModelRunner
from loraplex.scheduling.pages import AdapterNeed
from loraplex.scheduling.prefixes import PrefixKeys
from loraplex.text import sandbox
from tests.support.engines import check_staggered, greedy, make_engine, run_staggered, step_until
from tests.support.scheduling import add, make, spans, step
from tests.support.tiny import random_prompt

POISON = 7
CHAT = [{"role": "user", "content": "fox"}]


@pytest.mark.parametrize("error", [ValueError("boom"), torch.OutOfMemoryError("boom")], ids=repr)
def test_an_exception_fails_only_its_request_and_leaves_no_bad_page(tiny, monkeypatch, error):
    def run(runner, runs, groups, use):
        if any(POISON in run.token_ids[32:] for run in runs):
            for each in runs:
                runner.pool.pages[list(each.pages[-(-each.start // 16) :])] = 0xFF
            raise error
        return real(runner, runs, groups, use)

    real, shared = ModelRunner.run, [9] * 32
    monkeypatch.setattr(ModelRunner, "run", run)
    requests = [
        greedy(shared + tail, name)
        for name, tail in [("full", [POISON]), ("full", [8]), (None, [8])]
    ]
    with make_engine(tiny, accumulate_requests=3, steps_between_polls=10_000) as engine:
        engine.submit(busy := greedy([5], "q-v", 300, n=64))
        step_until(engine, lambda _: engine.info()["running"])
        updates = []
        for count, request in enumerate(requests[:-1], 1):  # in order, and then all in one step
            engine.submit(request)
            updates += step_until(engine, lambda _, count=count: engine.info()["held"] == count)
        engine.submit(requests[-1])
        updates += step_until(engine, lambda seen: len(seen) == 3)
        engine.abort(busy)
        bad, *good = sorted(updates, key=lambda update: requests.index(update.request))
        assert "boom" in str(bad.error)
        for update in good:
            tiny.judge.check(update.request.adapter, update.request.input_ids, update.outputs[0])
        assert engine.info()["preemptions"] == 1


def test_a_sequence_that_uploads_ahead_keeps_no_page_of_a_failed_piece():
    scheduler = make()
    scheduler.uploads_ahead = True
    add(scheduler, 1)
    step(scheduler)
    writer = add(scheduler, 9, keys=PrefixKeys(4, []))
    reader = add(scheduler, 9, AdapterNeed("cold", 1), keys=PrefixKeys(4, []))
    plan = scheduler.schedule()
    assert (plan.early, reader.num_computed) == ((reader,), 8)

    def run(pieces):
        if any(piece.sequence is writer for piece in pieces):
            raise MemoryError
        return [[] for _ in pieces]

    run_isolating_faults(plan, run, scheduler, SimpleNamespace(require_device=lambda: None))
    scheduler.remove(writer)
    assert (reader, 0, 9) in spans(step(scheduler))


def test_a_failed_allocation_spoils_no_later_step(tiny, monkeypatch):
    def empty(*shape, **options):
        if shape == (128, 12) and not failures:
            failures.append(shape)
            raise MemoryError
        return real(*shape, **options)

    real, failures = torch.empty, []
    with make_engine(tiny, kernels="cpu", max_batch_tokens=128) as engine:
        monkeypatch.setattr(torch, "empty", empty)
        (bad,) = run_staggered(engine, [greedy(random_prompt(100))])
        assert bad.error
        check_staggered(engine, tiny.judge, [greedy(random_prompt(100))])


def test_a_step_too_large_for_memory_is_run_in_parts(tiny, monkeypatch):
    def run(runner, runs, groups, use):
        if len(runs) > 1:
            raise MemoryError
        return real(runner, runs, groups, use)

    real = ModelRunner.run
    monkeypatch.setattr(ModelRunner, "run", run)
    with make_engine(tiny) as engine:
        check_staggered(
            engine, tiny.judge, [greedy(random_prompt(9), x) for x in ("full", None, "wide")], gap=0
        )


def test_an_adapter_that_overflows_fails_alone_and_caches_nothing(tiny, tmp_path):
    own = tiny.copy(tmp_path)
    config = shutil.copytree(own.adapters / "full", own.adapters / "huge") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1e29}))
    prompt = random_prompt(40)
    with make_engine(own) as engine:
        (bad,) = run_staggered(engine, [greedy(prompt, "huge")])
        assert "'huge' gave logits that are not finite" in str(bad.error)
        assert not engine._loop._scheduler.pages._by_key
        bad, good = run_staggered(engine, [greedy(prompt, "huge"), greedy(prompt, "full")], gap=0)
        assert bad.error
        own.judge.check("full", prompt, good.outputs[0])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "more than 2 s",
        ),
        ("{{ (messages[0].content * 10 ** 10) | length }}", "MemoryError"),
        ("{{ messages[0].content * 10 ** 8 }}", "wrote more than|more than 2 s"),
        ("{{ messages.__class__.__mro__ }}", "unsafe|rejects"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
@pytest.mark.slow
def test_an_adapters_template_is_bounded(tiny, tmp_path, monkeypatch, template, message):
    monkeypatch.setattr(sandbox, "_banned", {})
    own = tiny.copy(tmp_path)
    (own.adapters / "q-v" / "chat_template.jinja").write_text(template)
    with make_engine(own) as engine:
        for _ in range(2):
            with pytest.raises(InvalidArgumentError, match=message):
                engine.generate([Request(messages=CHAT, adapter="q-v")])
        assert own.tokenizer.decode(engine.tokenize(Request(messages=CHAT))).endswith("assistant:")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target_modules": r"(.|.|\w|\S)*\d{3}(.|.)*"}, "takes too long"),
        ({"r": 8193}, "from 1 to 8192"),
        ({"revision": " " * 2**22}, "the limit is 4 MiB"),
    ],
    ids=["pattern", "rank", "size"],
)
@pytest.mark.slow
def test_an_adapters_config_is_bounded(tiny, tmp_path, change, message):
    own = tiny.copy(tmp_path)
    config = own.adapters / "q-v" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with make_engine(own) as engine:
        bad, good = run_staggered(engine, [greedy([5], "q-v"), greedy([5], "full")], gap=0)
    assert message in str(bad.error)
    own.judge.check("full", [5], good.outputs[0])


@pytest.mark.slow
def test_a_weights_file_past_the_limit_is_refused_and_evicts_nothing(tiny):
    with make_engine(tiny, max_adapter_bytes="20KiB", host_cache="64KiB") as engine:
        good, bad = run_staggered(engine, [greedy([5], "q-v"), greedy([5], "wide")], gap=20)
        assert (good.error, engine.info()["host_evictions"]) == (None, 0)
    assert "the limit is 20 KiB (max_adapter_bytes)" in str(bad.error)
