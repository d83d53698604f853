"""The engine equals PEFT, whatever shares the batch and whatever happens to the pool."""

import pytest
import torch

from tests.support.engines import (
    DEVICE,
    HALF_DTYPES,
    check_staggered,
    greedy,
    make_engine,
    ready_on_submit,
    run_staggered,
)
from tests.support.judge import TOLERANCE, Judge
from tests.support.tiny import ADAPTERS, FAMILIES, random_prompt

NAMES = ["full", "q-v", None, "full", "team/mlp", "wide"]


def mixed_requests(lengths=(3, 47, 17, 140, 1, 32), tokens=20):
    return [
        greedy(random_prompt(length), name, tokens + 3 * (i % 3))
        for i, (length, name) in enumerate(zip(lengths, NAMES, strict=True))
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_staggered_mixed_batches(zoo, family):
    with (
        make_engine(zoo[family], max_batch_tokens=40, threads=2) as engine,
        ready_on_submit(engine),
    ):
        check_staggered(engine, zoo[family].judge, mixed_requests())
        assert engine.info()["most_adapters_in_a_step"] >= 3


def test_the_judge_tells_the_adapters_apart(tiny, engine):
    prompt = random_prompt(9)
    for name in ADAPTERS:
        ((output,),) = engine.generate([greedy(prompt, name)])
        base, _ = tiny.judge.score(None, prompt, output.token_ids)
        assert (base - torch.tensor(output.token_logprobs)).abs().max() > 20 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_half_precision_strays_at_most_twice_as_far_as_peft(zoo, dtype):
    tiny = zoo["qwen3"]
    half = Judge(tiny.model, tiny.adapters, getattr(torch, dtype), DEVICE)
    count = 40 if DEVICE == "cuda" else 4
    requests = [greedy(random_prompt(30), name, count, prompt_logprobs=0) for name in NAMES[:3]]
    with make_engine(tiny, kernels="triton", dtype=dtype) as engine:
        results = engine.generate(requests)
    for request, (output,) in zip(requests, results, strict=True):
        first, *rest = request.input_ids
        ours = [
            entry[t]["logprob"] for entry, t in zip(output.prompt_logprobs[1:], rest, strict=True)
        ]
        ours = torch.tensor(ours + output.token_logprobs)
        exact, _ = tiny.judge.score(request.adapter, [first], rest + output.token_ids)
        theirs, _ = half.score(request.adapter, [first], rest + output.token_ids)
        assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


def test_a_pool_too_small_for_its_load_preempts_and_stays_right(tiny):
    with make_engine(tiny, memory="340KiB", max_batch_tokens=32) as engine:
        requests = [greedy(random_prompt(20 + i), NAMES[i % 6], 90) for i in range(12)]
        check_staggered(engine, tiny.judge, requests, gap=0)
        assert engine.info()["preemptions"] > 0


def test_an_evicted_adapter_leaves_nothing_in_its_place(tiny):
    with make_engine(tiny, memory="300KiB") as engine:
        resident = []
        for name in ["full", "wide", "full", "q-v", None]:
            check_staggered(engine, tiny.judge, [greedy(random_prompt(9), name)])
            resident.append(engine.info()["adapter_pages"])
        assert resident[0] == resident[2] != resident[1]


def test_seeded_samples_and_prompt_scores_survive_preemption(tiny, engine):
    def requests():
        sampling = {"temperature": 1, "prompt_logprobs": 2}
        return [greedy(random_prompt(40, i), "q-v", 70, seed=i, **sampling) for i in range(5)]

    with make_engine(tiny, memory="80KiB", max_batch_tokens=7) as small:
        squeezed = run_staggered(small, requests(), gap=0)
        assert small.info()["preemptions"] > 0
    for update, request in zip(squeezed, requests(), strict=True):
        (output,), ((alone,),) = update.outputs, engine.generate([request])
        assert output.token_ids == alone.token_ids
        expected = tiny.judge.logprobs("q-v", request.input_ids)[:-1]
        assert output.prompt_logprobs[0] is None
        scored = zip(output.prompt_logprobs[1:], request.input_ids[1:], expected, strict=True)
        for entry, token, row in scored:
            assert set(entry) == {token, *row.topk(2).indices.tolist()}
            assert all(abs(entry[t]["logprob"] - row[t]) <= TOLERANCE for t in entry)


def test_more_rows_than_one_slice_of_logits(tiny, engine):
    prompt = random_prompt(300)
    requests = [greedy(prompt, "full", 2, prompt_logprobs=0), greedy([5], "q-v", 3, n=128)]
    (scored,), *many = engine.generate([*requests, greedy([5], None, 3, n=128), greedy([6], n=9)])
    expected, _ = tiny.judge.score("full", prompt[:1], prompt[1:])
    actual = [e[t]["logprob"] for e, t in zip(scored.prompt_logprobs[1:], prompt[1:], strict=True)]
    assert (torch.tensor(actual) - expected).abs().max() <= TOLERANCE
    for adapter, first, samples in zip(["q-v", None, None], [5, 5, 6], many, strict=True):
        tiny.judge.check(adapter, [first], samples[-1])


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_graph_captured_with_one_adapter_serves_the_others(tiny):
    with make_engine(tiny) as engine:
        counts = []
        for name in [None, "q-v", "team/mlp", None]:
            check_staggered(engine, tiny.judge, [greedy(random_prompt(9), name)])
            counts.append(engine.info()["cuda_graphs"])
        assert counts == [1, 2, 2, 2]
