"""Baichuan 1 and 2, with RoPE and with ALiBi."""

import json
import shutil

import pytest
import sentencepiece
import torch

from loraplex import InvalidArgumentError, Request, Settings
from loraplex.models.native import read_architecture
from loraplex.models.native.baichuan import alibi_slopes
from tests.support.baichuan import (
    ASSISTANT,
    RECORDED,
    USER,
    check_recorded,
    save_as_phi3,
    save_recorded,
)
from tests.support.engines import DEVICE, check_staggered, greedy, make_engine
from tests.support.folders import edit_config, edit_json, edit_weights
from tests.support.tiny import random_prompt

ROPE = {"max_position_embeddings": 256}
HEAD = "base_model.model.lm_head"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_recorded(tmp_path_factory.mktemp("small"), 400, 2, torch.bfloat16, **ROPE)


@pytest.fixture(scope="module")
def engine(small):
    with make_engine(small, baichuan_version=2) as engine:
        yield engine


@pytest.fixture(scope="module")
def pieces(small):
    return sentencepiece.SentencePieceProcessor(model_file=str(small.model / "tokenizer.model"))


@pytest.mark.parametrize("kernels", ["auto", "triton"][: 1 + (DEVICE == "cpu")])
def test_the_13b_equals_its_publishers_code(recorded_baichuan, kernels):
    # The interpreter takes seconds for a step.
    cases, count = (RECORDED, 8) if kernels == "auto" else (RECORDED[3:4], 2)
    options = {} if kernels == "auto" else {"kernels": kernels}
    with make_engine(recorded_baichuan, max_batch_tokens=24, **options) as engine:
        answers = engine.generate(greedy(c["input_ids"], c["adapter_id"], count) for c in cases)
    for case, (answer,) in zip(cases, answers, strict=True):
        check_recorded({key: case[key][:count] for key in ("token_ids", "token_logprobs")}, answer)


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(("version", "ranks"), [(1, 1), (2, 1), (2, 2)])
def test_the_7b_equals_the_same_weights_in_transformers(small, tmp_path, version, ranks):
    twin = save_as_phi3(small, tmp_path, normed_head=version == 2)
    requests = [greedy(random_prompt(40), "w-pack"), greedy(random_prompt(9))]
    with make_engine(small, baichuan_version=version, tensor_parallel=ranks) as engine:
        check_staggered(engine, twin.judge, requests)


BIG = {"hidden_size": 5120, "num_hidden_layers": 40, "num_attention_heads": 40}


@pytest.mark.parametrize(
    ("changes", "settings", "alibi", "normed", "context"),
    [
        ({"vocab_size": 125696}, {}, False, True, 256),
        ({"vocab_size": 64000, "architectures": ["BaiChuanForCausalLM"]}, {}, False, False, 256),
        ({"vocab_size": 64016, "max_position_embeddings": None}, {}, True, False, 512),
        (BIG | {"vocab_size": 125700}, {}, True, True, 512),
        ({"vocab_size": 64000}, {"baichuan_positions": "alibi"}, True, False, 512),
        (BIG | {"vocab_size": 64000}, {"baichuan_positions": "rope"}, False, False, 256),
        ({"vocab_size": 125696}, {"baichuan_version": 1}, False, False, 256),
    ],
)
def test_what_the_config_leaves_out_is_inferred_or_given(
    small, tmp_path, changes, settings, alibi, normed, context
):
    edit_json(shutil.copyfile(small.model / "config.json", tmp_path / "config.json"), **changes)
    config = read_architecture(tmp_path, Settings("m", **settings))
    attention = config.layers[0][0]
    found = bool(attention.alibi), config.normed_head, config.context_length
    assert found == (alibi, normed, context)
    assert any(attention.rope.inverse_frequencies) != alibi


def test_what_cannot_be_inferred_is_not_guessed(small, tiny):
    with pytest.raises(InvalidArgumentError, match=r"vocab_size of 400 .* --baichuan-version"):
        make_engine(small)
    with pytest.raises(InvalidArgumentError, match=r"baichuan_version is set, but .* a llama"):
        make_engine(tiny, baichuan_version=2)


def test_the_slopes_of_forty_heads():
    expected = [2 ** (-(h + 1) / 4) for h in range(32)] + [
        2 ** (-(2 * j + 1) / 8) for j in range(8)
    ]
    assert alibi_slopes(40) == pytest.approx(expected)


def test_text_is_plain_sentencepiece(engine, pieces):
    text = "  the fox 你好\n🦊 "
    assert engine.tokenize(Request(text=text)) == pieces.encode(text)
    assert engine.tokenize(Request(text="fox</s>dog")) == [
        *pieces.encode("fox"),
        2,
        *pieces.encode("dog"),
    ]
    ((echoed,),) = engine.generate(
        [Request(input_ids=[1, *pieces.encode(text), 399], echo=True, sampling={"max_tokens": 1})]
    )
    assert echoed.text.startswith(f"<s>{text}")
    for seed in range(5):
        ((output,),) = engine.generate([greedy([300], None, 60, temperature=2, seed=seed)])
        assert output.text == pieces.decode(
            [token for token in output.token_ids if 2 < token < 320]
        )


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def test_each_message_is_encoded_alone_after_its_roles_token(engine, pieces):
    turns = chat(("system", "th"), ("user", "e fox"), ("assistant", "dog"), ("user", "你"))
    system, fox, dog, you = (pieces.encode(turn["content"]) for turn in turns)
    expected = [*system, USER, *fox, ASSISTANT, *dog]
    assert engine.tokenize(Request(messages=turns)) == [*expected, USER, *you, ASSISTANT]
    assert engine.tokenize(Request(messages=turns[:3])) == expected
    assert engine.info()["has_chat_template"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"messages": chat(("user", "a"), ("system", "b"))},
            r"messages\[1\] has the role 'system'",
        ),
        ({"messages": chat(("tool", "a"))}, "has the role 'tool'"),
        ({"messages": chat(("user", "a")), "tools": [{"type": "function"}]}, "has no tools"),
        ({"messages": chat(("user", "a")) * 5000}, "too long"),
    ],
)
def test_what_the_chat_format_cannot_say_is_refused(engine, fields, message):
    with pytest.raises(InvalidArgumentError, match=message):
        engine.generate([Request(**fields)])


def test_an_adapters_own_tokenizer_files(small, pieces, tmp_path):
    own = small.copy(tmp_path)
    for name in ("w-pack", "all-linear"):
        for file in ("tokenizer.model", "tokenizer_config.json"):
            shutil.copy(small.model / file, own.adapters / name)
    # As transformers 5 saves it, with no add_bos_token.
    settings = own.adapters / "all-linear" / "tokenizer_config.json"
    settings.write_text('{"tokenizer_class": "BaichuanTokenizer"}')
    edit_json(
        own.adapters / "w-pack" / "tokenizer_config.json",
        chat_template="{{ bos_token }}{{ messages[0].content }}</s><go>",
        added_tokens_decoder={
            "2": {"content": "</s>", "special": True, "single_word": True},
            "320": {"content": "<go>", "special": True},
        },
    )
    turns, fox = chat(("user", "fox")), pieces.encode("fox")
    with make_engine(own, baichuan_version=2) as engine:
        assert engine.tokenize(Request(messages=turns, adapter="w-pack")) == [1, *fox, 2, 320]
        copied = engine.tokenize(Request(messages=turns, adapter="all-linear"))
        assert copied == [USER, *fox, ASSISTANT]


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_saved_head_is_normed_too(small, tmp_path, ranks):
    own, head = small.copy(tmp_path), torch.randn(400, 32) * torch.rand(400, 1)
    twin = save_as_phi3(small, tmp_path / "twin", normed_head=True)
    for tiny, weight in ((own, head), (twin, torch.nn.functional.normalize(head))):
        edit_config(tiny.adapters / "w-pack", modules_to_save=["lm_head"])
        edit_weights(tiny.adapters / "w-pack", lambda t, w=weight: t.update({f"{HEAD}.weight": w}))
    with make_engine(own, baichuan_version=2, tensor_parallel=ranks) as engine:
        check_staggered(engine, twin.judge, [greedy([5, 6], "w-pack"), greedy([5, 6])], gap=0)


def test_a_lora_on_a_normed_head_is_refused(small, tmp_path):
    own = small.copy(tmp_path)
    lora = {f"{HEAD}.lora_A.weight": torch.ones(1, 32), f"{HEAD}.lora_B.weight": torch.ones(400, 1)}
    edit_config(own.adapters / "w-pack", target_modules=["W_pack", "lm_head"])
    edit_weights(own.adapters / "w-pack", lambda tensors: tensors.update(lora))
    with make_engine(own, baichuan_version=2) as engine:
        with pytest.raises(InvalidArgumentError, match=r"'w-pack' is refused: .* NormHead"):
            engine.generate([greedy([5], "w-pack")])
        assert json.dumps(engine.adapters()).count("NormHead") == 1
