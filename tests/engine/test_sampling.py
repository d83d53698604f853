"""Each sampling key, against transformers' own logits processors where it has one."""

import json
import shutil
from collections import Counter

import pytest
import torch
import transformers

from loraplex import InvalidArgumentError, Request
from loraplex.sampling.draw import Draw
from loraplex.sampling.params import SamplingParams, parse_sampling
from loraplex.sampling.sampler import choose_tokens
from tests.support.engines import DEVICE, greedy, make_engine
from tests.support.judge import TOLERANCE
from tests.support.tiny import CONTEXT, END_OF_TURN, EOS, VOCAB, Tiny, random_prompt

PROMPT = random_prompt(12)


def tokens(engine, **sampling):
    return engine.generate([greedy(PROMPT, **sampling)])[0][0].token_ids


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_k": 600},
        {"top_p": 0.3},
        {"top_p": 0.99, "temperature": 3},  # a nucleus wider than the first guess
        {"min_p": 0.2},
        {"temperature": 2, "top_k": 30, "top_p": 0.6, "min_p": 0.3},
    ],
    ids=str,
)
def test_draws_follow_transformers_distribution(keys):
    logits, params, count = 2 * torch.randn(1, 1000), SamplingParams(**keys), 6000
    expected = logits / params.temperature
    for value, warper in [
        (params.top_k, transformers.TopKLogitsWarper),
        (params.top_p, transformers.TopPLogitsWarper),
        (params.min_p, transformers.MinPLogitsWarper),
    ]:
        expected = warper(value)(None, expected) if value else expected
    expected = expected.softmax(-1)[0]
    draws = [Draw(params, str(seed), [0], 1, ()) for seed in range(count)]
    chosen = choose_tokens(logits.expand(count, -1).contiguous().to(DEVICE), draws)
    seen = chosen.cpu().bincount(minlength=1000)
    assert seen[expected == 0].sum() == 0
    assert (seen[expected * count > 15] > 0).all()
    # Kolmogorov-Smirnov at a significance of 0.001, with the likeliest tokens first.
    order = expected.argsort(descending=True)
    assert (seen / count - expected)[order].cumsum(0).abs().max() < 1.95 / count**0.5


def test_a_seed_fixes_the_samples_whatever_shares_the_batch(engine):
    def seeded(seed):
        return greedy(PROMPT, "full", 20, temperature=1, seed=seed, n=2)

    (alone,) = engine.generate([seeded(7)])
    other, _, shared = engine.generate(
        [seeded(8), greedy(PROMPT, top_k=3, temperature=2), seeded(7)]
    )
    assert [o.token_ids for o in shared] == [o.token_ids for o in alone]
    assert len({tuple(o.token_ids) for o in [*alone, *other]}) == 4
    assert tokens(engine, temperature=1, max_tokens=20) != tokens(
        engine, temperature=1, max_tokens=20
    )


def test_repetition_penalty_equals_transformers(tiny, engine):
    expected = tiny.judge.model(None).generate(
        torch.tensor([PROMPT]), max_new_tokens=60, repetition_penalty=1.7, eos_token_id=VOCAB
    )
    actual = tokens(engine, max_tokens=60, repetition_penalty=1.7)
    assert actual == expected[0, len(PROMPT) :].tolist() != tokens(engine, max_tokens=60)


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 0.7), (-1.5, 0.5)])
def test_presence_and_frequency_count_the_output_only(tiny, engine, presence, frequency):
    chosen = tokens(engine, max_tokens=80, presence_penalty=presence, frequency_penalty=frequency)
    assert chosen != tokens(engine, max_tokens=80)
    rows = tiny.judge.logprobs(None, PROMPT + chosen)[len(PROMPT) - 1 :]
    for i, token in enumerate(chosen):
        for seen, count in Counter(chosen[:i]).items():
            rows[i, seen] -= presence + frequency * count
        assert rows[i].max() - rows[i, token] <= TOLERANCE


def test_logprobs_come_before_temperature_bias_and_penalties(tiny, engine):
    keys = {"temperature": 3, "logit_bias": {"9": 100}, "repetition_penalty": 1.1, "logprobs": 3}
    ((output,),) = engine.generate([greedy(PROMPT, "q-v", 4, **keys)])
    assert output.token_ids == [9] * 4
    tiny.judge.check("q-v", PROMPT, output, greedy=False)
    row, entry = tiny.judge.logprobs("q-v", PROMPT)[-1], output.logprobs[0]
    ranked = row.argsort(descending=True).tolist()
    assert {t: e["rank"] for t, e in entry.items()} == {
        t: ranked.index(t) + 1 for t in [9, *ranked[:3]]
    }
    assert entry[9]["decoded_token"] == tiny.tokenizer.decode([9])


@pytest.mark.parametrize("end", [EOS, END_OF_TURN], ids=["tokenizer", "generation_config"])
def test_both_sources_of_end_ids_stop_unless_ignored_or_too_early(engine, end):
    def run(**keys):
        (output,) = engine.generate([greedy(PROMPT, logit_bias={end: 100}, **keys)])[0]
        return [token == end for token in output.token_ids], output.finish_reason

    assert run(ignore_eos=False) == ([True], "stop")
    assert run(ignore_eos=False, max_tokens=1) == ([True], "stop")
    assert run(ignore_eos=False, min_tokens=3) == ([False] * 3 + [True], "stop")
    assert run(ignore_eos=True) == ([True] * 8, "length")


def test_a_stop_token_ends_the_answer_and_adds_no_text(tiny, engine):
    free = tokens(engine)
    ((output,),) = engine.generate([greedy(PROMPT, stop_token_ids=[free[3]])])
    end = free.index(free[3])
    assert (output.token_ids, output.finish_reason) == (free[: end + 1], "stop")
    assert output.text == tiny.tokenizer.decode(free[:end], skip_special_tokens=True)


@pytest.mark.parametrize(("length", "expected"), [(5, 256), (CONTEXT - 7, 7)])
def test_unset_max_tokens_is_256_or_what_is_left(engine, length, expected):
    ((output,),) = engine.generate([greedy(random_prompt(length), max_tokens=None)])
    assert (len(output.token_ids), output.finish_reason) == (expected, "length")


@pytest.mark.parametrize("config", [{"do_sample": True, "top_k": 1}, {"do_sample": False}])
def test_unset_keys_follow_generation_config(tiny, engine, tmp_path, config):
    model = shutil.copytree(tiny.model, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps(config))
    with make_engine(Tiny(model, tiny.adapters)) as configured:
        assert tokens(configured, temperature=None) == tokens(engine)
        assert tokens(configured, temperature=5, top_k=0, seed=1) != tokens(engine)


def test_lora_name_is_another_spelling_of_the_adapter(engine):
    assert tokens(engine, lora_name="full") == tokens(engine, adapter="full") != tokens(engine)
    with pytest.raises(InvalidArgumentError, match="adapter_id is 'q-v' but lora_name is 'full'"):
        engine.submit(Request(text="a", adapter="q-v", sampling={"lora_name": "full"}))


def test_values_may_be_strings_and_null_is_unset():
    given = {"max_tokens": "5", "top_p": "0.5", "ignore_eos": "False", "seed": None, "n": 2.0}
    given |= {"stop": "[", "stop_token_ids": "[3]", "logit_bias": '{"4": "-1"}'}
    assert parse_sampling(given) == {
        "max_tokens": 5,
        "top_p": 0.5,
        "ignore_eos": False,
        "n": 2,
        "stop": ("[",),
        "stop_token_ids": (3,),
        "logit_bias": {4: -1.0},
    }


BAD_VALUES = {
    "max_tokens": [0, 1.5, "many", True, [1], float("inf"), 10**400],
    "min_tokens": [-1, 9],
    "temperature": [-0.1, "nan", 1e300],
    "top_p": [0, 1.01],
    "top_k": [-2],
    "min_p": [2],
    "seed": [2**64, 0.5],
    "n": [0, 10**6],
    "repetition_penalty": [0],
    "presence_penalty": [2.5],
    "frequency_penalty": [-3],
    "logit_bias": [[1], {"x": 1}, {"1": 101}, {VOCAB: 1}, "{"],
    "stop": ["", [3], {"a": 1}, "\ud800"],
    "stop_token_ids": [[-1], [VOCAB], ["x"]],
    "ignore_eos": ["maybe", 2],
    "logprobs": [-1, 101],
    "prompt_logprobs": [True],
    "timeout_s": [0],
    "lora_name": [3],
    "skip_special_tokens": ["maybe"],
    "keep_special_tokens": [[3], ["a"] * 257, '["a"'],
    "bad_words_ids": [[3], [[]], [[-1]], [[3] * 129], [[3]] * (2**16 + 1), {"a": 1}],
    "sequence_bias": [[[3, 1.0]], [[[3], "nan"]], [[[3]]], {"(3,)": 1.0}],
    "suppress_tokens": [[-1], [[3]]],
    "no_repeat_ngram_size": [-1, 129],
    "exponential_decay_length_penalty": [3, [3], [3, 0]],
    "forced_eos_token_id": [VOCAB],
    "typical_p": [0],
    "num_beams": [2, True],
    "max_new_tokens": [5],
    "temprature": [1, None],
}


@pytest.mark.parametrize("key", BAD_VALUES)
def test_a_bad_value_or_key_is_named(engine, key):
    for value in BAD_VALUES[key]:
        with pytest.raises(InvalidArgumentError, match=key):
            tokens(engine, **{key: value})
