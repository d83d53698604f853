"""One adapter, saved in the ways that people save it."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from loraplex import InvalidArgumentError, Request
from tests.support.engines import GREEDY, check_staggered, greedy, make_engine
from tests.support.folders import edit_config, edit_json, edit_tensors, edit_weights
from tests.support.tiny import EOS, VOCAB, Tiny, random_prompt, save_adapter

CHAT = [{"role": "user", "content": "the fox"}]


@pytest.fixture(scope="module")
def tiny(zoo, tmp_path_factory):
    tiny = zoo["llama"].copy(tmp_path_factory.mktemp("formats"))
    save_adapter(tiny.adapters / "dora", tiny.model, {"use_dora": True})
    return tiny


@pytest.fixture
def copy(tiny, tmp_path):
    return lambda name: shutil.copytree(tiny.adapters / name, tiny.adapters / tmp_path.name)


def assert_is(engine, tiny, folder, original):
    prompt = random_prompt(9)
    tiny.judge.check(original, prompt, engine.generate([greedy(prompt, folder.name)])[0][0])


def rename(folder, *pairs):
    def change(tensors):
        for key in list(tensors):
            new = key
            for old, text in pairs:
                new = new.replace(old, text)
            tensors[new] = tensors.pop(key)

    edit_weights(folder, change)


@pytest.mark.parametrize(
    "pairs",
    [
        [("base_model.model.", "")],
        [("base_model.model.model.", "base_model.model.")],
        [("model.layers", "model.language_model.layers")],
        [("model.model.layers", "model.language_model.model.layers")],
        [("base_model.", "module._orig_mod.base_model.")],
        [(".self_attn", "._checkpoint_wrapped_module.self_attn")],
        [(".weight", ".default.weight"), ("_vector", "_vector.default.weight")],
    ],
    ids=lambda pairs: pairs[0][1] or "bare",
)
def test_key_prefixes(engine, tiny, copy, pairs):
    rename(folder := copy("dora"), *pairs)
    assert_is(engine, tiny, folder, "dora")


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights(engine, tiny, copy, zipped):
    path = (folder := copy("q-v")) / "adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    torch.save(tensors, path.with_suffix(".bin"), _use_new_zipfile_serialization=zipped)
    path.unlink()
    assert_is(engine, tiny, folder, "q-v")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_from_windows(engine, tiny, copy, encoding):
    path = (folder := copy("full")) / "adapter_config.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_is(engine, tiny, folder, "full")


@pytest.mark.parametrize(
    "extra",
    [
        {"target_modules": ["q_proj", "v_proj", "in_proj_z", "attn.proj"]},
        {"target_modules": None, "fan_in_fan_out": None, "use_dora": None},
        {"task_type": "SEQ_2_SEQ_LM", "enable_lora": None, "merge_weights": False},
        {"an_option_of_next_year": None, "init_lora_weights": "gaussian"},
    ],
    ids=str,
)
def test_old_and_odd_configs(engine, tiny, copy, extra):
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2} | extra
    ((folder := copy("q-v")) / "adapter_config.json").write_text(json.dumps(config))
    assert_is(engine, tiny, folder, "q-v")


def to_mlx(folder, config):
    """mlx-lm computes y + scale * (x @ lora_a) @ lora_b."""
    edit_weights(folder, lambda t: t.update({k: v.t().contiguous() for k, v in t.items()}))
    pairs = [("_A.weight", "_a"), ("_B.weight", "_b"), ("lora_magnitude_vector", "m")]
    rename(folder, ("base_model.model.", ""), *pairs)
    (folder / "adapter_model.safetensors").rename(folder / "adapters.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"iters": 500, "seed": 0} | config))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("q-v", {"fine_tune_type": "lora", "lora_parameters": {"rank": 1, "scale": 2.0}}),
        ("q-v", {"lora_parameters": {"rank": 1, "alpha": 16, "scale": 2, "keys": ["q_proj"]}}),
        ("dora", {"fine_tune_type": "dora", "lora_parameters": {"rank": 8, "scale": 1.0}}),
    ],
)
def test_mlx_lm(engine, tiny, copy, name, config):
    to_mlx(folder := copy(name), config)
    assert_is(engine, tiny, folder, name)
    (entry,) = (entry for entry in engine.adapters() if entry["name"] == folder.name)
    assert ("set scale to 32" in str(entry)) == ("alpha" in config["lora_parameters"])


def test_another_base_models_name_is_a_warning(engine, tiny, copy):
    edit_config(folder := copy("full"), base_model_name_or_path="unsloth/other-bnb-4bit")
    assert_is(engine, tiny, folder, "full")
    warned = {entry["name"]: entry.get("warnings") for entry in engine.adapters()}
    assert "trained on 'unsloth/other-bnb-4bit'" in warned[folder.name][0]
    assert warned["full"] is None


def test_gpt2_checkpoints_without_their_prefix(zoo, tmp_path):
    def strip(tensors):
        tensors.update(
            {key.removeprefix("transformer."): tensors.pop(key) for key in list(tensors)}
        )
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)

    model = shutil.copytree(zoo["gpt2"].model, tmp_path / "model")
    edit_tensors(model / "model.safetensors", strip)
    with make_engine(Tiny(model, zoo["gpt2"].adapters)) as engine:
        check_staggered(engine, zoo["gpt2"].judge, [greedy(random_prompt(9), "full")])


def test_an_adapters_own_tokenizer_template_and_end_ids(engine, tiny):
    options = {"modules_to_save": ["embed_tokens", "lm_head"]}
    folder = save_adapter(tiny.adapters / "own", tiny.model, options, vocab=VOCAB + 2)
    tiny.judge.vocab_sizes["own"] = VOCAB + 2
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.model)
    tokenizer.add_tokens([f"[{i}]" for i in range(len(tokenizer), VOCAB + 1)])
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = f"[{VOCAB}]{{{{ messages[0].content }}}}"
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 77, "do_sample": false}')

    def ask(name, **sampling):
        sampling = {"max_tokens": 3, "logprobs": 0} | sampling
        return engine.generate([Request(messages=CHAT, adapter=name, sampling=sampling)])[0][0]

    prompt = [VOCAB, *tokenizer.encode("the fox", add_special_tokens=False)]
    assert engine.tokenize(Request(messages=CHAT, adapter="own")) == prompt
    tiny.judge.check("own", prompt, ask("own", ignore_eos=True))
    assert ask("own", logit_bias={VOCAB: 100}).text == f"[{VOCAB}]" * 3
    reasons = [ask("own", logit_bias={t: 100}).finish_reason for t in (VOCAB + 1, 77, EOS)]
    assert reasons == ["stop", "stop", "length"]
    assert ask("full", logit_bias={77: 100}).finish_reason == "length"


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_template_alone(engine, tiny, copy, file):
    folder, template = copy("full"), "Q: {{ messages[0].content }}"
    if file.endswith(".json"):
        edit_json(shutil.copy(tiny.model / file, folder / file), chat_template=template)
    else:
        (folder / file).write_text(template)
    expected = tiny.tokenizer.encode("Q: the fox", add_special_tokens=False)
    assert engine.tokenize(Request(messages=CHAT, adapter=folder.name)) == expected
    assert engine.tokenize(Request(messages=CHAT, adapter=f"q-v:1+{folder.name}:1")) == expected

    other = shutil.copytree(tiny.adapters / "q-v", folder / "other")
    (other / "chat_template.jinja").write_text("R: {{ messages[0].content }}")
    with pytest.raises(InvalidArgumentError, match="tokenizers, templates or generation configs"):
        engine.generate([greedy([5], f"{folder.name}:1+{folder.name}/other:1")])


def test_a_named_template_for_tools_and_one_charge_for_equal_tokenizers(tiny, copy):
    folder = copy("q-v")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.model)
    tokenizer.chat_template = {"default": "the", "tool_use": "fox"}
    tokenizer.save_pretrained(folder)
    twin = shutil.copytree(folder, folder / "twin")
    with make_engine(tiny) as engine:
        sizes = []
        for name in ("q-v", folder.name, f"{folder.name}/{twin.name}"):
            chats = (Request(messages=CHAT, tools=tools, adapter=name) for tools in (None, [{}]))
            texts = [tokenizer.decode(engine.tokenize(chat)) for chat in chats]
            sizes.append(engine.info()["host_cache_bytes"])
    assert texts == ["the", "fox"]
    assert sizes[2] - sizes[1] == sizes[0] < sizes[1] - sizes[0]


@pytest.mark.parametrize("whole", [True, False])
def test_copied_tokenizer_files_change_nothing_and_cost_nothing(tiny, copy, whole):
    folder = copy("team/mlp")
    if whole:
        tiny.tokenizer.save_pretrained(folder)
    (folder / "added_tokens.json").write_text('{"<end>": 2}')
    with make_engine(tiny) as engine:
        sizes, outputs = [], []
        for name in ("team/mlp", folder.name):
            request = Request(messages=CHAT, adapter=name, sampling=GREEDY | {"max_tokens": 9})
            outputs.append(engine.generate([request])[0][0].token_ids)
            sizes.append(engine.info()["host_cache_bytes"])
    assert (outputs[1], sizes[1]) == (outputs[0], 2 * sizes[0])
