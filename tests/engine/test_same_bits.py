"""On the CPU, a native model gives a request the same bits, whatever else is going on."""

import pytest

from tests.support.engines import greedy, make_engine, run_staggered
from tests.support.tiny import random_prompt
from tests.support.variants import PROMPT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FEW = dict.fromkeys((5, 6, 7), 8)  # so that the answer repeats itself, and drafts are right
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 1}


def bits(answers):
    return [(own.token_ids, own.token_logprobs, own.logprobs) for own in answers]


@pytest.mark.parametrize(
    ("family", "names", "settings"),
    [
        ("llama", ["full", "dora", "alora", "ends", "tokens-apart", "full:0.5+q-v:2"], {}),
        ("gemma3", ["wide", "everything", "ends-dora"], {}),
        ("gpt2", ["biases"], {}),
        ("qwen2", ["full"], {"quantize": "w8a8"}),
        ("qwen2", ["full"], {"quantize": "int8", "kv_cache_dtype": "fp8"}),
    ],
    ids=["llama", "gemma3", "gpt2", "w8a8", "int8"],
)
def test_alone_among_others_cached_preempted_and_drafted(variants, family, names, settings):
    tiny = variants(family, [x for x in names if x not in ("full", "wide") and ":" not in x])
    requests = [
        greedy([*random_prompt(110 * (i % 2)), *PROMPT], name, 40, logit_bias=FEW, **keys)
        for i, name in enumerate([*names, None])
        for keys in ({"logprobs": 3}, SAMPLED)
    ]

    def engine_with(**more):
        return make_engine(tiny, kernels="cpu", **settings, **more)

    with engine_with(prefix_cache="off") as engine:
        expected = bits(engine.generate([request])[0][0] for request in requests)
    with engine_with(threads=3) as engine:
        for _ in range(2):
            answers = [own for (own,) in engine.generate(requests)]
            assert bits(answers) == expected
        assert all(own.num_cached_tokens for own in answers)

    with engine_with(max_batch_tokens=13, draft_tokens=4) as engine:
        scheduler, schedule = engine._loop._scheduler, engine._loop._scheduler.schedule

        def preempt_at_times():
            if scheduler.num_steps % 17 == 16 and len(scheduler.running) > 1:
                scheduler.preempt([*scheduler.running][-1])
            return schedule()

        scheduler.schedule = preempt_at_times
        assert bits(own.outputs[0] for own in run_staggered(engine, requests, 3)) == expected
        assert engine.info()["preemptions"] > 0 < engine.info()["accepted_tokens"]
