"""Structured output, beside other requests."""

import json
import re
import threading

import pytest
import transformers

from loraplex import InvalidArgumentError, Request
from tests.support.engines import greedy, make_engine, step_until
from tests.support.tiny import VOCAB, random_prompt, save_adapter

pytest.importorskip("llguidance")  # `make gpu-check` runs with nothing installed
jsonschema = pytest.importorskip("jsonschema")

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "tags": {"type": "array", "items": {"enum": ["é", 2, None]}, "maxItems": 3},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
}
CHOICES = ["no", "no way", 'say "日本"\n', "a|b"]


def guided(adapter, **sampling):
    sampling = {"n": 6, "seed": 1, "logprobs": 0, "max_tokens": 120} | sampling
    return Request(input_ids=[5], adapter=adapter, sampling=sampling)


def test_each_kind_in_one_batch_with_a_free_request(tiny, engine):
    requests = [
        guided("full", json_schema=SCHEMA),
        guided("q-v", regex="[a-c]{2}-[0-9]{1,3}", ignore_eos=True),
        guided(None, choice=CHOICES, n=30, temperature=50),
        greedy([5], "wide", 20),
    ]
    objects, codes, chosen, (free,) = results = engine.generate(requests)
    for output in objects:
        jsonschema.validate(json.loads(output.text), SCHEMA)
    assert all(re.fullmatch(r"[a-c]{2}-[0-9]{1,3}", output.text) for output in codes)
    assert {output.text for output in chosen} == set(CHOICES)
    tiny.judge.check("wide", [5], free)
    for request, samples in zip(requests[:3], results, strict=False):
        assert {output.finish_reason for output in samples} == {"stop"}
        tiny.judge.check(request.adapter, [5], samples[0], greedy=False)


def test_whitespace_cannot_fill_the_budget(tiny, engine):
    blank = {token: 100 for token in range(VOCAB - 8) if tiny.tokenizer.decode([token]).isspace()}
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    schema["x-guidance"] = {"whitespace_flexible": True, "whitespace_pattern": r"\s+"}
    ((output,),) = engine.generate([guided(None, json_schema=schema, logit_bias=blank, n=1)])
    assert output.text == "[1, 1]"


def test_the_same_answer_under_preemption_and_with_drafts(tiny, engine):
    def texts(engine):
        (samples,) = engine.generate([guided("q-v", regex="(ab|c){60}", n=8)])
        return [output.text for output in samples]

    with make_engine(tiny, memory="80KiB", draft_tokens=4) as small:
        assert texts(small) == texts(engine)
        assert small.info()["preemptions"] > 0


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapters_own_tokenizer(tiny, tmp_path):
    own = tiny.copy(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.model)
    tokenizer.add_tokens([f"word{number}" for number in range(10)])
    options = {"modules_to_save": ["embed_tokens", "lm_head"]}
    tokenizer.save_pretrained(
        save_adapter(own.adapters / "grown", own.model, options, vocab=VOCAB + 2)
    )
    with make_engine(own) as engine:
        results = engine.generate([guided(name, choice=["word9"], n=1) for name in ("grown", None)])
    assert [output.text for (output,) in results] == ["word9"] * 2
    assert [output.token_ids[0] == VOCAB + 1 for (output,) in results] == [True, False]


def test_a_sentencepiece_tokenizer(recorded_baichuan):
    with make_engine(recorded_baichuan) as engine:
        (samples,) = engine.generate([guided(None, regex="(yes|no) [a-z]{3}é")])
    assert all(re.fullmatch("(yes|no) [a-z]{3}é", output.text) for output in samples)


def test_a_slow_compilation_holds_up_no_other_request(tiny, engine, monkeypatch):
    from loraplex.inputs.grammar import Grammars

    go, real = threading.Event(), Grammars.compile
    monkeypatch.setattr(Grammars, "compile", lambda *given: go.wait(60) and real(*given))
    slow, free = [guided(None, regex="a") for _ in range(6)], greedy(random_prompt(9), "full")
    for request in (*slow, free):
        engine.submit(request)
    assert [update.request for update in step_until(engine, bool)] == [free]
    go.set()
    assert not any(update.error for update in step_until(engine, lambda seen: len(seen) == 6))


def test_requests_with_one_grammar_compile_it_once_and_share_its_first_mask(engine, monkeypatch):
    from loraplex.inputs import grammar

    masks, real = [], grammar.allowed_tokens
    monkeypatch.setattr(grammar, "allowed_tokens", lambda *given: masks.append(1) or real(*given))
    requests = [guided(None, regex="[x-z]", cache_salt=salt) for salt in "aaaaab"]
    texts = [output.text for samples in engine.generate(requests) for output in samples]
    assert len(texts) == 36
    assert set(texts) <= set("xyz")
    assert len(masks) == 2 + len(texts)  # one for each salt, and one after each token


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        ({"regex": "("}, "regex cannot be followed"),
        ({"regex": "a" * 300_000}, "1 to 262144 characters"),
        ({"json_schema": {"type": "thing"}}, "json_schema cannot be followed"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema cannot be followed"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be followed"),
        ({"json_schema": "[]"}, "must be a JSON object"),
        ({"choice": []}, "list of 1 to"),
        ({"choice": ["a", ""]}, "each of choice"),
        ({"choice": ["a"], "regex": "a"}, "at most one of"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_grammar_is_named(engine, sampling, message):
    with pytest.raises(InvalidArgumentError, match=message):
        engine.generate([guided(None, **sampling)])
