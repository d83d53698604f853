"""When the base's tokenizer stands in for an adapter's, and what loading one costs others."""

import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from loraplex.adapters.peft.text import TextReader
from loraplex.text.tokenizer import TextRules

RULES, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
CLEANING = {
    "clean_up_tokenization_spaces": True,
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
}


@pytest.fixture
def reader(tiny):
    return TextReader(tiny.model, TextRules.read(tiny.model))


@pytest.fixture
def files(tiny):
    def edited(name=SETTINGS, **changes):
        own = {x: (tiny.model / x).read_bytes() for x in (RULES, SETTINGS, TEMPLATE)}
        return own | {name: json.dumps(json.loads(own[name]) | changes).encode()}

    return edited


def behaviour(tokenizer):
    token_ids = tokenizer.encode("The  fox . <end> x", special=True)
    texts = [tokenizer.decode(token_ids, special=special) for special in (False, True)]
    return token_ids, texts, tokenizer.eos_token_id


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (RULES, {"normalizer": {"type": "Lowercase"}}),
        (RULES, {"pre_tokenizer": {"type": "Whitespace"}}),
        (RULES, {"post_processor": None}),
        (RULES, {"decoder": {"type": "Fuse"}}),
        (SETTINGS, {"split_special_tokens": True}),
        (SETTINGS, CLEANING),
        (SETTINGS, {"eos_token": "<end>"}),
        (SETTINGS, {"extra_special_tokens": ["fox"]}),
        (SETTINGS, {"pad_token": "x"}),
    ],
    ids=str,
)
def test_a_tokenizer_that_behaves_differently_is_its_own(reader, files, name, changes):
    own = reader.read(files(name, **changes)).tokenizer
    assert behaviour(own) != behaviour(reader.base.tokenizer)


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "special"])
def test_so_is_one_whose_added_token_has_another_flag(reader, files, flag):
    added = json.loads(files()[RULES])["added_tokens"]
    added[2][flag] = not added[2][flag]
    own = reader.read(files(RULES, added_tokens=added)).tokenizer
    assert behaviour(own) != behaviour(reader.base.tokenizer)


def test_what_trainers_change_in_passing_leaves_the_bases(reader, files):
    idle = {"pad_token": "</s>", "padding_side": "left", "model_max_length": 9}
    assert reader.read(files(**idle)) is reader.base


def test_a_special_token_counts_if_the_template_prints_it(reader, files):
    rules = [
        reader.read(files(pad_token=token) | {TEMPLATE: b"{{ pad_token }}"})
        for token in ("<s>", "</s>")
    ]
    assert [each.tokenizer.render([{}], None) for each in rules] == ["<s>", "</s>"]


def test_a_tokenizer_with_its_own_template_and_end_shares_the_bases_vocabulary(reader, files):
    own = reader.read(files(eos_token="<end>") | {TEMPLATE: b"{{ eos_token }}"}).tokenizer
    base, chat = reader.base.tokenizer, [{"role": "user", "content": "a"}]
    assert own._tokenizer is base._tokenizer
    assert (own.render(chat, None), own.eos_token_id) == ("<end>", 2)
    assert (base.render(chat, None), base.eos_token_id) == ("<s>user: a<end>assistant:", 1)


def test_equal_tokenizers_are_one_and_live_only_while_held(reader, files):
    first, second = (reader.read(files(eos_token="<end>", model_max_length=n)) for n in (8, 9))
    assert first.tokenizer is second.tokenizer is not reader.base.tokenizer
    held = weakref.ref(first.tokenizer)
    del first, second
    gc.collect()
    assert held() is None


def test_a_slow_load_holds_up_only_the_readers_of_its_files(reader, files, monkeypatch):
    slow, load, loads = files(eos_token="<end>"), reader._load, []
    began, may_end = threading.Event(), threading.Event()

    def gated(own):
        loads.append(own)
        if own == slow:
            began.set()
            assert may_end.wait(120)
        return load(own)

    monkeypatch.setattr(reader, "_load", gated)
    with ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(reader.read, slow) for _ in range(2)]
        try:
            assert began.wait(60)
            assert threads.submit(reader.read, files()).result(60) is reader.base
        finally:
            may_end.set()
    assert waiting[0].result().tokenizer is waiting[1].result().tokenizer
    assert loads.count(slow) == 1
