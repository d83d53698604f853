"""Adapter folders that are odd, broken or unsupported."""

import shutil
import threading
from fractions import Fraction

import pytest
import torch

from loraplex import InvalidArgumentError, NotFoundError
from loraplex.adapters.peft.reader import AdapterReader
from tests.support.engines import check_staggered, greedy, make_engine, run_staggered, step_until
from tests.support.folders import edit_config, edit_weights
from tests.support.tiny import random_prompt

KEY = "base_model.model.model.layers.1.self_attn.q_proj.lora_{}.weight"


@pytest.fixture(scope="module")
def tiny(zoo, tmp_path_factory):
    return zoo["llama"].copy(tmp_path_factory.mktemp("faults"))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.adapters / "full", tiny.adapters / tmp_path.name)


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
        ("use_bdlora", {"nblocks": 2}),
        ("kasa_config", {"beta": 0.1}),
        ("use_qalora", True),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("target_parameters", ["mlp.experts"]),
        ("init_lora_weights", "loftq"),
        ("peft_type", None),
        ("use_dora", "yes"),
        ("rank_pattern", {"(": 4}),
        ("target_modules", ["query_key_value"]),
        ("init_lora_weights", "pissa_niter_4"),
        ("peft_type", "XLORA"),
        ("task_type", "MASKED_LM"),
        ("use_a_variant_of_next_year", True),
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
        (lambda t: t.pop(KEY.format("B")), "lora_B of model.layers.1.self_attn.q_proj, which is"),
        (lambda t: t.update({KEY.format("A"): torch.ones(17, 64)}), "is [17, 64]"),
        (lambda t: t[KEY.format("A")].fill_(torch.nan), "layers.1.self_attn.q_proj hold NaN"),
        (lambda t: t[KEY.format("B")][-1, -1:].fill_(torch.inf), "NaN or infinity"),
        (lambda t: t.update({KEY.format("A"): torch.ones(17, 72).int()}), "is I32"),
        (lambda t: t.update({"score.weight": torch.ones(2)}), "has a head"),
        (lambda t: t.update({"vision_model.q.lora_A.weight": torch.ones(2)}), "no module"),
        (lambda t: t.update({KEY.format("A").replace("1", "2"): torch.ones(2)}), "no module"),
        (lambda t: t.update({KEY.replace("lora_{}.", ""): torch.ones(72, 72)}), "would go unused"),
        (lambda t: t.update({KEY.format("A.other"): torch.ones(17, 72)}), "the same tensor"),
        (lambda t: t.update({"lm_head.weight": torch.ones(340, 72)}), "333 rows for model.embed"),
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


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "magnitude of"),
        ({"lora_bias": True}, "lora_B.bias of"),
        ({"modules_to_save": ["lm_head"]}, "own weight of lm_head"),
        ({"layers_to_transform": 0}, "would go unused"),
        ({"rank_pattern": {"k_proj": 4}}, "call for [4, 72]"),
    ],
)
def test_a_config_that_contradicts_the_weights_is_refused(engine, tiny, folder, changes, message):
    edit_config(folder, **changes)
    assert message in str(refusal(engine, tiny, folder.name))


def test_a_pickle_of_more_than_tensors_is_not_unpickled(engine, tiny, folder):
    (folder / "adapter_model.safetensors").unlink()
    torch.save({"a": Fraction(1, 2)}, folder / "adapter_model.bin")
    assert "never unpickled" in str(refusal(engine, tiny, folder.name))


@pytest.mark.parametrize("mix", ["full:nan", "full:1e999", "full:", "full:1+", "full:x+q-v:1"])
def test_a_malformed_mix_is_invalid(engine, tiny, mix):
    assert isinstance(refusal(engine, tiny, mix), InvalidArgumentError)


def test_an_unknown_part_of_a_mix_is_not_found(engine):
    with pytest.raises(NotFoundError, match="'nobody'"):
        engine.generate([greedy([5], "full:1+nobody:1")])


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
    edit_config(shutil.copytree(folder, folder / "other"), lora_alpha=3)
    assert digest(f"{folder.name}/other") != digest("full")


def test_a_slow_read_holds_up_no_other_request(tiny, monkeypatch):
    read, release = AdapterReader.read, threading.Event()

    def slow_read(reader, folder, stamp):
        assert folder.name != "wide" or release.wait(60)
        return read(reader, folder, stamp)

    monkeypatch.setattr(AdapterReader, "read", slow_read)
    with make_engine(tiny) as engine:
        for _ in range(10):
            engine.submit(greedy([4], "wide"))
        check_staggered(engine, tiny.judge, [greedy([4], "full"), greedy([4])])
        release.set()
        assert not any(u.error for u in step_until(engine, lambda updates: len(updates) == 10))
