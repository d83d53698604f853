"""Base models that must be refused, and odd ones that must not be."""

import shutil

import pytest
import safetensors.torch
import torch

from loraplex import InvalidArgumentError, NotFoundError, Request, Settings
from tests.support.engines import check_staggered, greedy, make_engine
from tests.support.folders import edit_json, edit_tensors
from tests.support.tiny import Tiny, random_prompt


@pytest.fixture
def copy(tiny, tmp_path):
    return Tiny(shutil.copytree(tiny.model, tmp_path / "model"), tiny.adapters)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "needs score.weight"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"model_type": "gpt2", "architectures": None, "add_cross_attention": True}, "add_cross"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"intermediate_size": 100}, r"gate_proj.weight is \[150, 72\]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"mlp_bias": False}, "does not use, such as model.layers.0.mlp.down_proj.bias"),
    ],
)
def test_what_the_decoder_lacks_is_refused_by_name(copy, changes, message):
    edit_json(copy.model / "config.json", **changes)
    with pytest.raises(InvalidArgumentError, match=message):
        make_engine(copy, model_impl="native")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("cut", [True, False], ids=["cut off", "missing"])
def test_a_damaged_folder_is_refused(copy, file, cut):
    path = copy.model / file
    path.write_bytes(path.read_bytes()[:100]) if cut else path.unlink()
    with pytest.raises(InvalidArgumentError, match=file.split(".")[0]):
        make_engine(copy)


def test_a_path_that_is_not_there_is_not_found(tmp_path):
    with pytest.raises(NotFoundError, match="neither a folder nor a hub id"):
        make_engine(Tiny(tmp_path / "absent", tmp_path))


def test_an_old_config_and_old_buffers_are_understood(copy):
    old = {
        "rope_parameters": None,
        "rope_theta": 300,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    }
    edit_json(copy.model / "config.json", **old)
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(
        copy.model / "model.safetensors", lambda tensors: tensors.update({name: torch.ones(6)})
    )
    with make_engine(copy) as engine:
        check_staggered(engine, copy.judge, [greedy(random_prompt(30), "full")])


def pickle_weights(copy, alter=dict, **options):
    source = copy.model / "model.safetensors"
    weights = alter(safetensors.torch.load_file(source))
    torch.save(weights, copy.model / "pytorch_model.bin", **options)
    source.unlink()


@pytest.mark.parametrize("zipped", [True, False], ids=["mapped", "before torch 1.6"])
def test_pickled_weights(tiny, copy, zipped):
    pickle_weights(copy, _use_new_zipfile_serialization=zipped)
    with make_engine(copy) as engine:
        check_staggered(engine, tiny.judge, [greedy(random_prompt(9), "full")])


def test_a_pickle_that_would_run_code_or_is_cut_off_is_refused(copy):
    pickle_weights(copy, lambda weights: weights | {"extra": shutil.Error()})
    with pytest.raises(InvalidArgumentError, match=r"pytorch_model.bin: it holds objects other"):
        make_engine(copy)
    path = copy.model / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InvalidArgumentError, match=r"cannot read the model's pytorch_model.bin"):
        make_engine(copy)


def test_the_operators_template_serves_all_but_an_adapter_with_its_own(tiny, tmp_path):
    own, template = tiny.copy(tmp_path), tmp_path / "chat.jinja"
    template.write_text("{{ messages[0].content }}!", encoding="utf-8-sig")
    shutil.copy(tiny.model / "tokenizer.json", own.adapters / "q-v")
    (own.adapters / "wide" / "chat_template.jinja").write_text("{{ messages[0].content }}?")
    messages = [{"role": "user", "content": "fox"}]
    with make_engine(own, chat_template=template) as engine:
        for name, text in [(None, "fox!"), ("full", "fox!"), ("q-v", "fox!"), ("wide", "fox?")]:
            token_ids = engine.tokenize(Request(messages=messages, adapter=name))
            assert tiny.tokenizer.decode(token_ids) == text


@pytest.mark.parametrize("text", [None, "{% for %}", "chatml"])
def test_a_bad_template_stops_the_start(tiny, tmp_path, text):
    if text:
        (tmp_path / "chat.jinja").write_text(text)
    with pytest.raises(InvalidArgumentError, match=r"chat template .*chat\.jinja"):
        make_engine(tiny, chat_template=tmp_path / "chat.jinja")


def test_a_tied_config_with_its_own_head_follows_transformers(copy):
    edit_json(copy.model / "config.json", tie_word_embeddings=True)
    with make_engine(copy) as engine:
        check_staggered(engine, copy.judge, [greedy(random_prompt(5))])


@pytest.mark.parametrize(
    ("text", "size"), [("2MiB", 2**21), ("1.5 gib", 3 * 2**29), ("2GB", 2 * 10**9), (4096, 4096)]
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert Settings("m", memory=text).memory == size


@pytest.mark.parametrize(
    "bad",
    [
        {"memory": "lots"},
        {"memory": "0"},
        {"threads": "0"},
        {"dtype": "int4"},
        {"timeout": "nan"},
        {"mem": "1"},
        {"prefill_share": "1.5"},
        {"accumulate_requests": "0"},
        {"tensor_parallel": True},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(InvalidArgumentError, match=next(iter(bad))):
        Settings.from_parameters({"model": "m"} | bad)
