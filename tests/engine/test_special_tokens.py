"""Whatever reads generated text sees the special tokens that the model made."""

import pytest

from loraplex.models.sampling_params import parse_sampling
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
