"""With no MODEL, the base comes from the adapters' configs."""

import json
import shutil

import pytest

from loraplex.adapters.peft.base_names import base_warning
from loraplex.launch.cli import main
from loraplex.launch.config_file import read_config_file
from tests.support import quantized
from tests.support.folders import edit_config


@pytest.fixture
def name_bases(tmp_path):
    def write(bases):
        for name, base in bases.items():
            (tmp_path / "adapters" / name).mkdir(parents=True)
            config = json.dumps({"peft_type": "LORA", "base_model_name_or_path": base})
            (tmp_path / "adapters" / name / "adapter_config.json").write_text(config, "utf-8-sig")
        return ["init", "--adapters", str(tmp_path / "adapters"), "-o", str(tmp_path / "out")]

    return write


def test_one_base_however_it_is_spelt(name_bases, tmp_path):
    command = name_bases({"a": "org/Base", "team/b": "Org/base", "unnamed": None, "broken": 1})
    (tmp_path / "adapters/broken/adapter_config.json").write_text("{")
    assert main(command) == 0
    assert '"org/Base"' in (tmp_path / "out/loraplex/config.pbtxt").read_text()


def test_several_bases_are_counted_and_get_a_config_file(name_bases, tmp_path, capsys):
    odd = 'a "quoted"\\ é\x1b'
    bases = {"v1.0": "org/m1.5", odd: "org/m1.5", "c": "other/m1.5", "d": "/content/\x1bdrive"}
    assert main(name_bases(bases)) == 1
    config, message = capsys.readouterr()
    assert "3 base models:\n     2  org/m1.5\n     1  other/m1.5\n" in message
    assert "\x1b" not in config + message
    assert "not on this machine" in config
    (tmp_path / "all.toml").write_text(config, encoding="utf-8")
    models, _ = read_config_file(tmp_path / "all.toml", {})
    found = {own: model.settings.model for model in models for own in model.settings.adapter}
    assert found == {f"{n}={tmp_path}/adapters/{n}": base for n, base in bases.items()}


@pytest.mark.parametrize(
    ("base", "flags", "message"),
    [
        ("/content/drive/base", [], "a path on the machine that it was trained on. Give MODEL"),
        ("C:\\models\\base", [], "a path on the machine"),
        ("/root/hub/models--org--base-1b/snapshots/abc", [], "Give MODEL: perhaps org/base-1b"),
        (None, [], "names a base model. Give MODEL"),
        ("org/base", ["--trust-remote-code"], "an adapter may not choose whose code runs"),
    ],
)
def test_a_base_that_cannot_be_taken_asks_for_model(name_bases, capsys, base, flags, message):
    assert main([*name_bases({"a": base}), *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_check_takes_the_adapters_own_quantised_base(zoo, tmp_path, capsys):
    tiny = quantized.quantise(zoo["qwen2"], tmp_path, quantized.bnb_4bit)
    adapter = shutil.copytree(tiny.adapters / "full", tmp_path / "adapter")
    edit_config(adapter, base_model_name_or_path=str(tiny.model))
    assert main(["check", str(adapter), "--verify"]) == 0
    assert f"can be served on {tiny.model}" in (out := capsys.readouterr().out)
    assert "equals PEFT" in out

    edit_config(adapter, base_model_name_or_path="unsloth/model-bnb-4bit")
    assert main(["check", str(adapter), "--model", str(zoo["qwen2"].model)]) == 0
    assert "trained on other weights" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("trained_on", "expected"),
    [
        ("unsloth/Qwen3-4B", None),
        ("unsloth/qwen3-4b-unsloth-bnb-4bit", "--quantize nf4-double"),
        ("mlx-community/Qwen3-4B-4bit", "is a quantised copy"),
        ("Qwen/Qwen3-4B-GPTQ-Int4", "is a quantised copy"),
        ("unsloth/Qwen3-8B-bnb-4bit", "not 'Qwen/Qwen3-4B'"),
    ],
)
def test_a_quantised_copy_of_the_served_base_is_told_apart(trained_on, expected):
    warning = base_warning(trained_on, "Qwen/Qwen3-4B", None)
    assert expected in warning if expected else warning is None
