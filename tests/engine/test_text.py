"""Prompts in and text out."""

import random

import pytest
import tokenizers
import transformers

from loraplex import InvalidArgumentError, Request
from loraplex.engine.detokenizer import Detokenizer, StopStrings
from loraplex.models.tokenizer import Tokenizer
from tests.support.engines import GREEDY, greedy, step_until
from tests.support.tiny import BOS, CONTEXT, VOCAB, random_prompt

TEXT = " naïve 日本語 and 👩‍👩‍👧 the  fox\ufffd!"
CHAT = [{"role": "user", "content": "the fox"}]


def byte_fallback_tokenizer():
    """As Llama 2's: spaces are marks on tokens, and the first one is dropped in decoding."""
    words = ["▁", "▁the", "▁fox", "▁and", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.Unigram([("<unk>", 0), *((w, -1.0) for w in words)], 0, True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


@pytest.fixture(params=["byte-level", "byte-fallback"])
def tokenizer(request, tiny):
    is_byte_level = request.param == "byte-level"
    return tiny.tokenizer.backend_tokenizer if is_byte_level else byte_fallback_tokenizer()


def pieces(tokenizer, prompt, token_ids):
    detokenizer = Detokenizer(tokenizer.decode, prompt)
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


def test_characters_arrive_whole_and_spaces_survive(tokenizer):
    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    for prompt in (" the fox", "日本"):
        sent = pieces(tokenizer, encode(prompt), encode(TEXT + "<s> the"))
        assert "".join(sent) == TEXT + " the"
        assert "日" in sent


def test_a_tokens_spelling_keeps_its_space_and_its_bytes(tokenizer, tmp_path):
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    ours, data = Tokenizer(tmp_path), b""
    for token in tokenizer.encode(TEXT, add_special_tokens=False).ids:
        text = ours.spell(token)
        data += ours.raw_bytes(token) if "\ufffd" in text else text.encode()
    assert data == TEXT.encode()


def test_any_tokens_decode_as_they_would_at_once(tiny):
    tokenizer, draw = tiny.tokenizer.backend_tokenizer, random.Random(0)
    for _ in range(300):
        prompt, ids = (draw.choices(range(VOCAB), k=n) for n in (3, 30))
        assert "".join(pieces(tokenizer, prompt, ids)) == tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("stops", "texts", "sent", "stopped"),
    [
        (["END"], ["aE", "N", "Db"], ["a", "", ""], True),
        (["END"], ["aE", "N", "x"], ["a", "", "ENx"], False),
        (["aab"], ["a", "a", "a", "b"], ["", "", "a", ""], True),
        (["abcd", "bc"], ["xabcd"], ["xa"], True),
        ([], ["E"], ["E"], False),
    ],
)
def test_no_part_of_a_stop_string_is_sent(stops, texts, sent, stopped):
    filter_ = StopStrings(stops)
    results = [filter_.add(text, True) for text in texts]
    assert ([text for text, _ in results], results[-1][1]) == (sent, stopped)


def test_stop_strings_span_tokens_in_a_stream(tiny, engine):
    (letter,) = tiny.tokenizer.encode("z", add_special_tokens=False)

    def run(**keys):
        engine.submit(greedy(random_prompt(4), stream=True, logit_bias={letter: 100}, **keys))
        updates = step_until(engine, lambda updates: updates and updates[-1].final)
        outputs = [update.outputs[0] for update in updates]
        return "".join(o.text for o in outputs), len(outputs), outputs[-1].finish_reason

    assert run(stop="zzz") == ("", 3, "stop")
    assert run(stop="zzz", min_tokens=5) == ("zz", 5, "stop")
    assert run(stop="zzy") == ("z" * 8, 8, "length")


def test_the_three_prompt_forms_agree(tiny, engine):
    tools = [{"type": "function", "function": {"name": "fox"}}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "the fox"}]}]
    for form, text in [
        ({"text": "the fox"}, "the fox"),
        ({"messages": CHAT}, "user: the fox<end>assistant:"),
        ({"messages": parts}, "user: the fox<end>assistant:"),
        (
            {"messages": CHAT, "tools": tools},
            'tools: [{"type": "function", "function": {"name": "fox"}}]\n'
            "user: the fox<end>assistant:",
        ),
    ]:
        prompt = tiny.tokenizer.encode(text)
        assert prompt.count(BOS) == 1
        ((output,),) = engine.generate([Request(**form, sampling=GREEDY | {"max_tokens": 9})])
        assert output.num_input_tokens == len(prompt)
        assert output.text == tiny.tokenizer.decode(output.token_ids, skip_special_tokens=True)
        tiny.judge.check(None, prompt, output)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({}, "exactly one"),
        ({"text": "a", "input_ids": [3]}, "exactly one"),
        ({"text": ""}, "prompt is empty"),
        ({"input_ids": []}, "prompt is empty"),
        ({"text": "a\ud800"}, "not valid UTF-8"),
        ({"input_ids": [3, VOCAB]}, f"token id {VOCAB}, outside the vocabulary"),
        ({"input_ids": [-1]}, "token id -1, outside the vocabulary"),
        ({"input_ids": [3] * CONTEXT}, f"no room .* context of {CONTEXT}"),
        ({"input_ids": [3] * 300, "sampling": {"max_tokens": 21}}, "exceed the model's context"),
        ({"text": "fox " * 10**7}, f"context: it has over {CONTEXT} tokens"),
        ({"text": "a", "sampling": {"n": 99, "logprobs": 99}}, "limit is 1000000"),
        ({"messages": []}, "one or more objects"),
        ({"messages": {"role": "user"}}, "one or more objects"),
        ({"messages": [{"content": "a"}]}, r"messages\[0\] has no role"),
        ({"messages": [{"role": "user", "content": 3}]}, "needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "type 'audio'"),
        ({"messages": [{"role": "nobody", "content": "a"}]}, "template rejects .* no such role"),
        ({"messages": CHAT, "tools": {"a": 1}}, "tools must be a list"),
        ({"text": "a", "tools": []}, "need messages"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_cause(engine, form, message):
    with pytest.raises(InvalidArgumentError, match=message):
        engine.generate([Request(**form)])
