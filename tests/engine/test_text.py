"""Prompts in and text out."""

import random
from bisect import bisect_left

import pytest
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from loraplex import InvalidArgumentError, Request
from loraplex.sampling.params import SamplingParams
from loraplex.text.answer_text import AnswerText
from loraplex.text.detokenizer import Detokenizer, StopStrings
from loraplex.text.tokenizer import Tokenizer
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


def byte_tokens(tokenizer):
    """The token of each byte."""
    letters = bytes_to_unicode()
    names = (letters[b] if tokenizer.token_to_id("Ġ") else f"<0x{b:02X}>" for b in range(256))
    return [tokenizer.token_to_id(name) for name in names]


@pytest.mark.parametrize(
    "run",
    [["<s>"], [10**5], b"\x80", b"\xe6", b"\xf0\x9f\x91", "\ufffd".encode(), [0x80, "<s>"]],
    ids=str,
)
def test_a_long_run_that_adds_no_character_costs_linear_work(tokenizer, run):
    table = dict(enumerate(byte_tokens(tokenizer))) | {"<s>": tokenizer.token_to_id("<s>")}
    prompt, after = (tokenizer.encode(x, add_special_tokens=False).ids for x in (" the", " fox日"))
    token_ids, decoded = [table.get(x, x) for x in run] * 1000 + after, []

    def decode(some):
        decoded.append(len(some))
        return tokenizer.decode(some)

    detokenizer = Detokenizer(decode, prompt)
    text = "".join(map(detokenizer.add, token_ids)) + detokenizer.flush()
    assert tokenizer.decode(prompt) + text == tokenizer.decode(prompt + token_ids)
    assert sum(decoded) < 60 * len(token_ids)


def test_long_runs_of_broken_and_whole_characters_decode_as_at_once(tiny):
    tokenizer, draw = tiny.tokenizer.backend_tokenizer, random.Random(0)
    table = byte_tokens(tokenizer)
    parts = [b"\x80", b"\xe6", b"\xe6\x97", b"\xf0\x9f\x91", *(x.encode() for x in "\ufffd日👩")]
    for _ in range(100):
        data = b"".join(draw.choices(parts, [9, 9, 9, 9, 9, 1, 1], k=100))
        assert "".join(pieces(tokenizer, [5], [table[b] for b in data])) == data.decode(
            errors="replace"
        )


def test_stop_strings_cost_linear_work(monkeypatch):
    lookups = []
    monkeypatch.setattr(
        "loraplex.text.detokenizer.bisect_left", lambda *x: lookups.append(1) or bisect_left(*x)
    )
    filter_ = StopStrings([f"{'a' * 1000}{number}" for number in range(256)])
    text = "".join(filter_.add("aa", True)[0] for _ in range(4000))
    assert text == "a" * 7000
    assert 8000 <= len(lookups) <= 2 * 8000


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


def test_spaces_are_cleaned_up_where_transformers_does(tokenizer, tmp_path):
    """It leaves them in for BPE."""
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, clean_up_tokenization_spaces=True
    )
    theirs.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    ours, draw = Tokenizer(tmp_path), random.Random(0)
    is_bpe = isinstance(tokenizer.model, tokenizers.models.BPE)
    assert ours.decode(ours.encode("a .", special=False)) == ("a ." if is_bpe else "a.")
    for _ in range(200):
        made = "a" + "".join(draw.choices([*"   '.,?!ntms", "ve", "re", "n't"], k=20))
        token_ids, text = ours.encode(made, special=False), AnswerText(ours, SamplingParams(), [])
        sent = [
            text.add(token, shown=True, may_stop=True, last=count == len(token_ids))[0]
            for count, token in enumerate(token_ids, 1)
        ]
        assert "".join(sent) == ours.decode(token_ids) == theirs.decode(token_ids)


def test_a_model_with_no_template_says_what_to_send(tiny):
    tokenizer = Tokenizer(tiny.model)
    tokenizer.set_template(None)
    with pytest.raises(InvalidArgumentError, match=r"/v1/completions.*text_input"):
        tokenizer.render(CHAT, None)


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
