"""Whatever reads generated text sees the special tokens that the model made."""

import random

import pytest

from loraplex.sampling.params import SamplingParams, parse_sampling
from loraplex.text.answer_text import AnswerText
from loraplex.text.tokenizer import Tokenizer
from tests.support.engines import greedy
from tests.support.tiny import BOS, END_OF_TURN, EOS, random_prompt


def answer(engine, **keys):
    """Rich in special tokens."""
    bias = dict.fromkeys([BOS, EOS, END_OF_TURN], 5)
    keys = {"temperature": 1, "seed": 0, "logit_bias": bias} | keys
    return engine.generate([greedy(random_prompt(5), max_tokens=60, **keys)])[0][0]


@pytest.mark.parametrize(
    ("keys", "skipped"),
    [
        ({}, {BOS, EOS, END_OF_TURN}),
        ({"skip_special_tokens": False}, set()),
        ({"skip_special_tokens": False, "keep_special_tokens": ["<s>"]}, set()),
        ({"keep_special_tokens": ["<end>", "<s>", "the", "<unheard of>"]}, {EOS}),
    ],
    ids=str,
)
def test_special_tokens_are_skipped_or_kept(tiny, engine, keys, skipped):
    output = answer(engine, **keys)
    assert {BOS, EOS, END_OF_TURN} < set(output.token_ids)
    assert output.text == tiny.tokenizer.decode([i for i in output.token_ids if i not in skipped])


@pytest.mark.parametrize("value", ["[TOOL_CALLS]", '["[TOOL_CALLS]"]', ["[TOOL_CALLS]"]])
def test_kept_tokens_may_be_one_string_or_json_text(value):
    assert parse_sampling({"keep_special_tokens": value})["keep_special_tokens"] == (
        "[TOOL_CALLS]",
    )


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny.model)


def sent(tokenizer, token_ids, **keys):
    text, pieces = AnswerText(tokenizer, SamplingParams(**keys), [5]), []
    for count, token in enumerate(token_ids, 1):
        piece, stopped = text.add(token, shown=True, may_stop=True, last=count == len(token_ids))
        pieces.append(piece)
        if stopped:
            return "".join(pieces), count
    return "".join(pieces), None


@pytest.mark.parametrize(
    ("made", "keys", "text", "count"),
    [
        ("AB<s>C", {"stop": ("<s>",)}, "AB", 3),
        ("AB<s>C", {"stop": ("B<s>C",)}, "A", 4),
        ("AB<s>D", {"stop": ("B<s>C",)}, "ABD", None),
        ("AB<s>", {"stop": ("B<s>C",)}, "AB", None),
        ("A<end>B", {"stop": ("end",)}, "A", 2),
        ("A<end>B", {"stop": ("end",), "skip_special_tokens": False}, "A<", 2),
        ("A<s>B<end>C", {"stop": ("<end>",), "keep_special_tokens": ("<s>",)}, "A<s>B", 4),
        ("AB<s>CD", {"stop": ("BC",)}, "A", 4),
        ("AB<s>CD", {"stop": ("BC",), "skip_special_tokens": False}, "AB<s>CD", None),
        ("日<s>本", {"stop": ("<s>本",)}, "日", 7),
    ],
    ids=str,
)
def test_stop_strings_see_special_tokens(tokenizer, made, keys, text, count):
    assert sent(tokenizer, tokenizer.encode(made, special=False), **keys) == (text, count)


def test_any_stop_strings_end_where_a_search_of_the_whole_text_does(tokenizer):
    draw, words = random.Random(0), ["A", "B", "<s>", "<end>"]
    for _ in range(1000):
        made = draw.choices(words, k=12)
        stops = tuple("".join(draw.choices(words, k=draw.randint(2, 4))) for _ in range(3))
        expected = tokenizer.decode(tokenizer.encode("".join(made), special=False)), None
        for count in range(len(made), 0, -1):
            shown = [word if len(word) == 1 else "" for word in made[:count]]
            starts = [
                start
                for texts in (made[:count], shown)
                for start in range(count)
                if "".join(texts[start:]) in stops
            ]
            if starts:
                expected = "".join(shown[: min(starts)]), count
        token_ids = tokenizer.encode("".join(made), special=False)
        assert sent(tokenizer, token_ids, stop=stops) == expected, (made, stops)


def test_a_stop_string_may_end_with_the_end_of_sequence(tiny, engine):
    a = tiny.tokenizer.convert_tokens_to_ids("A")
    keys = {"logit_bias": {a: 50, EOS: 100}, "min_tokens": 3, "ignore_eos": False}
    output = answer(engine, stop="A</s>", **keys)
    assert (output.token_ids, output.text, output.finish_reason) == ([a, a, a, EOS], "AA", "stop")


def test_logprobs_spell_special_tokens(tiny, engine):
    output = answer(engine)
    spelled = {i: own[i] for i, own in zip(output.token_ids, output.logprobs, strict=True)}
    assert [spelled[i]["decoded_token"] for i in (BOS, EOS)] == ["<s>", "</s>"]
