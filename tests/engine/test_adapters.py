"""Adapter folders that are odd, broken or unsupported."""

import json
import shutil
import threading

import pytest
import safetensors.torch
import torch

from loraplex import InvalidArgumentError, NotFoundError
from loraplex.adapters.reader import AdapterReader
from tests.support.engines import check_staggered, greedy, make_engine, run_staggered, step_until
from tests.support.tiny import Tiny, random_prompt

KEY = "base_model.model.model.layers.1.self_attn.q_proj.lora_{}.weight"


@pytest.fixture(scope="module")
def tiny(zoo, tmp_path_factory):
    """With an adapter folder that these tests may add to."""
    source = zoo["llama"]
    return Tiny(source.model, shutil.copytree(source.adapters, tmp_path_factory.mktemp("a") / "a"))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.adapters / "full", tiny.adapters / tmp_path.name)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, path)


def refusal(engine, tiny, name):
    """The error for that adapter. A request beside it must come out right."""
    prompt = random_prompt(7)
    good, bad = run_staggered(engine, [greedy(prompt, "q-v", 30), greedy(prompt, name)])
    tiny.judge.check("q-v", prompt, good.outputs[0])
    assert name[:20] in str(bad.error)
    return bad.error


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("use_dora", True),
        ("use_rslora", True),
        ("rank_pattern", {"q_proj": 4}),
        ("alpha_pattern", {"q_proj": 4}),
        ("layers_to_transform", 0),
        ("exclude_modules", ["k_proj"]),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("alora_invocation_tokens", [5]),
        ("init_lora_weights", "pissa"),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("an_option_of_next_year", 3),
        ("r", 0),
        ("lora_alpha", "big"),
        ("target_modules", "("),
    ],
)
def test_other_options_are_refused_by_name(engine, tiny, folder, option, value):
    edit_config(folder, **{option: value})
    error = refusal(engine, tiny, folder.name)
    assert isinstance(error, InvalidArgumentError)
    assert option in str(error)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(KEY.format("B")), "lora_B.weight, which is missing"),
        (lambda t: t.update({KEY.format("A"): torch.ones(17, 64)}), "is [17, 64]"),
        (lambda t: t[KEY.format("A")].fill_(torch.nan), "NaN"),
        (lambda t: t.update({"score.weight": torch.ones(2)}), "unused, such as score.weight"),
    ],
)
def test_every_tensor_is_used_or_the_adapter_is_refused(engine, tiny, folder, change, message):
    edit_weights(folder, change)
    assert message in str(refusal(engine, tiny, folder.name))


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_cut_off_file_is_refused_until_it_is_whole(engine, tiny, folder, file):
    whole = (folder / file).read_bytes()
    (folder / file).write_bytes(whole[:-40])
    assert file in str(refusal(engine, tiny, folder.name))
    (folder / file).write_bytes(whole)
    check_staggered(engine, tiny.judge, [greedy([4, 5], folder.name)])


def test_an_adapter_that_overflows_fails_alone_and_poisons_no_page(engine, tiny, folder):
    edit_weights(folder, lambda tensors: [tensor.mul_(1e30) for tensor in tensors.values()])
    assert "not finite" in str(refusal(engine, tiny, folder.name))
    check_staggered(engine, tiny.judge, [greedy([4], "full"), greedy([4])])


@pytest.mark.parametrize("name", ["ful", "team", "full/", ".hidden", "x" * 5000])
def test_an_unknown_name_is_not_found(engine, tiny, name):
    shutil.copytree(tiny.adapters / "full", tiny.adapters / ".hidden", dirs_exist_ok=True)
    assert isinstance(refusal(engine, tiny, name), NotFoundError)


def test_a_name_cannot_leave_the_folder(engine, tiny):
    for name in ["../a/full", "team/../full", str(tiny.adapters / "full")]:
        assert "leaves the adapter folder" in str(refusal(engine, tiny, name))


def test_identity_is_content_not_name(engine, folder):
    def digest(name):
        return engine.generate([greedy([4], name, 1)])[0][0].adapter_digest

    assert digest(folder.name) == digest("full") != digest(None)
    edit_config(folder, lora_alpha=3)
    assert digest(folder.name) != digest("full")


def test_a_slow_read_holds_up_no_other_request(tiny, monkeypatch):
    read, release = AdapterReader.read, threading.Event()

    def slow_read(reader, folder):
        assert folder.name != "wide" or release.wait(60)
        return read(reader, folder)

    monkeypatch.setattr(AdapterReader, "read", slow_read)
    with make_engine(tiny) as engine:
        for _ in range(10):
            engine.submit(greedy([4], "wide"))
        check_staggered(engine, tiny.judge, [greedy([4], "full"), greedy([4])])
        release.set()
        assert not any(u.error for u in step_until(engine, lambda updates: len(updates) == 10))
