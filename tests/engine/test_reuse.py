"""The prefix cache and drafts save work, and change no answer."""

import shutil
from dataclasses import replace

import pytest

from loraplex import LoraplexError
from loraplex.engine import loop
from tests.support.engines import check_staggered, greedy, make_engine, ready_on_submit
from tests.support.tiny import random_prompt
from tests.support.variants import INVOCATION
from tests.support.vision import picture, show

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = [token for token in random_prompt(80) if token not in INVOCATION][:70]


def cached(engine, tiny, name, prompt=PROMPT, judged_as=None, **sampling):
    ((answer,),) = engine.generate([greedy(prompt, name, **sampling)])
    tiny.judge.check(judged_as or name, prompt, answer)
    return answer.num_cached_tokens


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("ranks", [1, 2])
def test_hits_go_by_content_weight_and_salt(tiny, ranks):
    with make_engine(tiny, adapter=["same=full"], tensor_parallel=ranks) as engine:
        for name in (None, "full", "q-v", "full:0.5", "full:0.5+q-v:1"):
            assert [cached(engine, tiny, name) for _ in range(2)] == [0, 64]
        assert cached(engine, tiny, "same", judged_as="full") == 64
        assert cached(engine, tiny, "q-v:1+full:0.5", [*PROMPT[:40], 5, 6]) == 32
        assert [cached(engine, tiny, "full", cache_salt=salt) for salt in "aba"] == [0, 0, 64]
        assert cached(engine, tiny, "full", prompt_logprobs=0) == 0
        assert engine.info()["kv_pages"] == 0 < engine.info()["cached_pages"]


def test_an_answer_is_cached_for_the_next_turn_unless_the_cache_is_off(tiny):
    for setting, expected in (("on", 96), ("off", 0)):
        with make_engine(tiny, prefix_cache=setting) as engine:
            ((first,),) = engine.generate([greedy(PROMPT, "full", 30)])
            assert cached(engine, tiny, "full", [*PROMPT, *first.token_ids, 5]) == expected


def test_a_replaced_adapter_gets_nothing_of_the_old_ones(tiny, tmp_path, settle):
    live = tiny.copy(tmp_path)
    with make_engine(live) as engine:
        cached(engine, tiny, "full")
        shutil.copytree(tiny.adapters / "wide", live.adapters / "full", dirs_exist_ok=True)
        settle()
        assert cached(engine, tiny, "full", judged_as="wide") == 0


def test_an_activated_lora_shares_the_base_models_pages_before_its_invocation(variants):
    tiny, prompt = (
        variants("llama", ["alora", "alora-and-more"]),
        [*PROMPT[:40], *INVOCATION, *PROMPT],
    )
    with make_engine(tiny) as engine:
        assert [cached(engine, tiny, x, prompt) for x in (None, "alora", "alora")] == [0, 32, 112]
        assert cached(engine, tiny, "alora", [*prompt, *INVOCATION, 5]) == 112  # the base's
        assert cached(engine, tiny, "alora-and-more", prompt) == 0  # it has its own norms


def test_pictures_of_one_size_share_only_what_comes_before_them(vision_zoo):
    tiny, text = vision_zoo("llava"), "x" * 20
    with make_engine(tiny) as engine:
        for seed, name, expected in [(1, None, 0), (2, None, 16), (1, None, 48), (1, "all", 0)]:
            parts = [text, picture(seed), text]
            ((answer,),) = engine.generate([show(parts, name)])
            tiny.judge.check_parts(name, parts, answer)
            assert answer.num_cached_tokens == expected
        before = engine.info()["images_encoded"]
        engine.generate([show(parts, name, cache_salt="other")])
        assert engine.info()["images_encoded"] == before + 1


def test_a_failed_step_leaves_no_page_behind(tiny, monkeypatch):
    with make_engine(tiny) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(loop, "launch", lambda *_: 1 / 0)
            with pytest.raises(LoraplexError, match="ZeroDivisionError"):
                engine.generate([greedy(PROMPT, "full")])
        assert cached(engine, tiny, "full") == 0


def test_shared_prefixes_and_drafts_in_a_pool_that_is_too_small(tiny):
    names = ["q-v", None, "team/mlp"] * 4
    requests = [greedy([*PROMPT, i], name, 100) for i, name in enumerate(names)]
    with make_engine(tiny, memory="160KiB", draft_tokens=5, max_batch_tokens=24) as engine:
        check_staggered(engine, tiny.judge, requests)
        assert engine.info()["preemptions"] > 0 < engine.info()["drafted_tokens"]


FEW = dict.fromkeys((5, 6, 7), 8)  # so that the answer often repeats itself


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 0.7, "seed": 1, "n": 3},
        {"frequency_penalty": 0.05, "repetition_penalty": 1.1},
        {"stop_token_ids": [6], "min_tokens": 41},
    ],
    ids=str,
)
def test_drafts_change_no_token(tiny, sampling):
    requests = [greedy(PROMPT, name, 90, logit_bias=FEW, **sampling) for name in ("full", None)]
    requests.append(replace(requests[0], stream=True))
    answers, steps = [], []
    for count in (None, 6):
        with make_engine(tiny, draft_tokens=count) as engine, ready_on_submit(engine):
            answers.append([sample for samples in engine.generate(requests) for sample in samples])
            steps.append(engine.info())
    for plain, drafted in zip(*answers, strict=True):
        assert (drafted.token_ids, drafted.text) == (plain.token_ids, plain.text)
        assert drafted.token_logprobs == pytest.approx(plain.token_logprobs, abs=1e-4)
    assert steps[1]["drafted_tokens"] > steps[1]["accepted_tokens"] > 0
    assert steps[1]["steps"] < steps[0]["steps"]


def test_on_the_cpu_an_adapter_is_in_the_pool_or_in_the_host_cache(tiny):
    with make_engine(tiny, kernels="cpu", memory="300KiB", prefix_cache="off") as engine:
        pool, cache = engine._loop._runner.pool, engine._loop._intake.adapters.cache

        def is_in_pool(name):
            pages = cache.latest(tiny.adapters / name).adapter.adaptation.tiled.pages
            return 0 <= pages[0].data_ptr() - pool.pages.data_ptr() < pool.pages.nbytes

        cached(engine, tiny, "full")
        assert is_in_pool("full")
        assert cache.num_bytes < engine.info()["adapter_pages"] * pool.page.num_bytes / 10
        cached(engine, tiny, "wide")
        assert (is_in_pool("full"), is_in_pool("wide")) == (False, True)
        cached(engine, tiny, "full")
        assert cache.num_loads == 2
