"""`loraplex check`."""

import shutil

import pytest

from loraplex.launch.cli import main
from tests.support.folders import edit_config, edit_weights
from tests.support.tiny import VOCAB, save_adapter


def test_check_gives_the_servers_verdict(server, tiny, tmp_path, capsys):
    folder = shutil.copytree(tiny.adapters / "q-v", tmp_path / "copy")
    command = ["check", str(folder), "--model", str(tiny.model)]
    assert main(command) == 0
    report = " ".join(capsys.readouterr().out.split())
    with server.client() as client:
        digest = client.generate([5], "q-v", max_tokens=1).adapter_digest
    for fact in ("rank 1", "targets q_proj, v_proj", "KiB on disk", "mixes yes", digest):
        assert fact in report

    edit_config(folder, init_lora_weights="loftq")
    assert main(command) == 1
    assert "is refused: its init_lora_weights is 'loftq'" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("options", "vocab"),
    [
        ({"use_dora": True, "modules_to_save": ["embed_tokens", "lm_head"]}, VOCAB + 2),
        ({"alora_invocation_tokens": [11, 12]}, None),
    ],
)
def test_verify_compares_with_peft(tiny, tmp_path, capsys, options, vocab):
    folder = save_adapter(tmp_path / "a", tiny.model, options, vocab=vocab)
    assert main(["check", str(folder), "--model", str(tiny.model), "--verify"]) == 0
    assert "equals PEFT" in capsys.readouterr().out


def test_verify_shows_an_adapter_of_the_tower_a_picture(vision_zoo, capsys):
    tiny = vision_zoo("llava_next")
    assert main(["check", str(tiny.adapters / "all"), "--model", str(tiny.model), "--verify"]) == 0
    report = capsys.readouterr().out
    assert "fc1" in report
    assert "equals PEFT" in report


def test_verify_notices_keys_that_peft_would_ignore(tiny, tmp_path, capsys):
    def wrap(tensors):
        for key in list(tensors):
            tensors[key.replace("model.layers", "model.language_model.layers")] = tensors.pop(key)

    edit_weights(folder := shutil.copytree(tiny.adapters / "q-v", tmp_path / "a"), wrap)
    with pytest.warns(UserWarning, match="missing adapter keys"):
        assert main(["check", str(folder), "--model", str(tiny.model), "--verify"]) == 1
    assert "differs from PEFT" in capsys.readouterr().err
