"""Files that are good though odd are served, and for a bad one the message gives the cause."""

import shutil

import pytest
import safetensors.torch
import torch

from loraplex import InvalidArgumentError, NotFoundError
from loraplex.loading.download import locate_model
from tests.support.engines import greedy, make_engine
from tests.support.folders import edit_tensors, edit_weights
from tests.support.tiny import Tiny, save_adapter

WEIGHTS = "adapter_model.safetensors"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
LFS = "is a Git LFS pointer.*`git lfs pull`"
KEY = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
BASE_KEY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def tiny(zoo, tmp_path_factory):
    return zoo["llama"].copy(tmp_path_factory.mktemp("files"))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.adapters / "q-v", tiny.adapters / tmp_path.name)


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny.model, tmp_path / "model")


def assert_refused(engine, folder, words):
    with pytest.raises(InvalidArgumentError, match=words):
        engine.generate([greedy([5], folder.name)])


def assert_is(engine, tiny, folder, original):
    tiny.judge.check(original, [5, 6], engine.generate([greedy([5, 6], folder.name, 2)])[0][0])


def replace_weights(folder, name, text):
    """Any other file is only added."""
    if name.endswith((".safetensors", ".bin")):
        next(folder.glob("*.safetensors")).unlink()
    (folder / name).write_text(text)


def pickle_weights(folder, wrap=dict):
    tensors = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    torch.save(wrap(tensors), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()


TEXTS = ["tokenizer.json", "chat_template.jinja", "generation_config.json"]


@pytest.mark.parametrize(
    "name", [WEIGHTS, "adapter_model.bin", "adapter_config.json", "tokenizer.model", *TEXTS]
)
def test_an_adapters_git_lfs_pointer(engine, folder, name):
    replace_weights(folder, name, POINTER)
    if name.startswith("adapter"):
        assert "Git LFS" in engine.inspector.adapters(folder.name)[0]["error"]
    assert_refused(engine, folder, f"{name} {LFS}")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json", *TEXTS])
def test_a_models_git_lfs_pointer(model, name):
    replace_weights(model, name, POINTER.replace("\n", "\r\n"))
    with pytest.raises(InvalidArgumentError, match=f"{name} {LFS}"):
        make_engine(Tiny(model, None))


def test_a_pointer_that_nothing_reads_is_no_fault(engine, tiny, folder):
    tiny.tokenizer.save_pretrained(folder)
    for name in ("tokenizer.model", "adapter_model.bin", "training_args.bin"):
        (folder / name).write_text(POINTER)
    assert_is(engine, tiny, folder, "q-v")


def test_a_web_page_saved_in_place_of_the_weights(engine, folder):
    (folder / WEIGHTS).write_text("<!DOCTYPE html>\n" + "<p>" * 1000)
    assert_refused(engine, folder, "is a web page")


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.update({KEY: torch.empty(0)}), "lora_A.weight is empty.*ZeRO-3"),
        (lambda t: t.update({KEY: t[KEY].flatten()}), "lora_A.weight is flat.*FSDP"),
        (dict.clear, "holds no tensor.*ZeRO-3"),
        (lambda t: t.update({KEY: t[KEY].byte()}), "not floating point.*unquantised"),
    ],
)
def test_weights_that_were_saved_in_parts_or_quantised(engine, folder, change, words, pickled):
    edit_weights(folder, change)
    if pickled:
        pickle_weights(folder)
    assert_refused(engine, folder, words)


def test_a_training_checkpoint_is_no_weights_file(engine, folder):
    pickle_weights(folder, lambda tensors: {"state_dict": tensors, "step": 3})
    assert_refused(engine, folder, "no flat dictionary of tensors")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.update({BASE_KEY: torch.empty(0)}), "ZeRO-3"),
        (lambda t: t.update({KEY: t.pop(BASE_KEY)}), "merge_and_unload"),
    ],
)
def test_a_model_that_was_saved_in_parts_or_unmerged(model, change, words):
    edit_tensors(model / "model.safetensors", change)
    with pytest.raises(InvalidArgumentError, match=words):
        make_engine(Tiny(model, None))


def test_missing_weights_name_what_is_there(engine, folder, model):
    (folder / WEIGHTS).rename(folder / "lora.safetensors")
    (folder / WEIGHTS).symlink_to("../blobs/gone")
    assert_refused(engine, folder, rf"It holds {WEIGHTS} \(a broken link\), lora.safetensors")
    (model / "model.safetensors").rename(model / "model.fp16.safetensors")
    with pytest.raises(InvalidArgumentError, match=r"It holds model\.fp16\.safetensors"):
        make_engine(Tiny(model, None))
    with pytest.raises(InvalidArgumentError, match=f"own folder, such as {model}"):
        locate_model(str(model.parent))


def test_a_folder_without_a_config_says_so(engine, folder):
    (folder / "adapter_config.json").unlink()
    with pytest.raises(NotFoundError, match=r"its folder has no adapter_config\.json"):
        engine.generate([greedy([5], folder.name)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_other_floating_point_types(engine, tiny, folder, dtype):
    edit_weights(folder, lambda t: t.update({key: x.to(dtype) for key, x in t.items()}))
    assert_is(engine, tiny, folder, folder.name)


def test_a_whole_state_dict_with_the_bases_own_weights(engine, tiny, folder):
    whole = {key: x.clone() for key, x in tiny.judge.model("q-v").state_dict().items()}
    whole["base_model.model.model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(6)
    safetensors.torch.save_file(whole, folder / WEIGHTS)
    assert_is(engine, tiny, folder, "q-v")


def test_a_saved_projection_is_refused_for_that(engine, tiny):
    folder = save_adapter(tiny.adapters / "saved", tiny.model, {"modules_to_save": ["down_proj"]})
    assert_refused(engine, folder, "modules_to_save replaces model.layers.0.mlp.down_proj whole")


def test_files_that_peft_does_not_read(engine, tiny, folder):
    for name in ("non_lora_trainables.bin", "optimizer.pt", "config.json", "trainer_state.json"):
        (folder / name).write_text("{}")
    assert_is(engine, tiny, folder, folder.name)
    (warning,) = engine.inspector.adapters(folder.name)[0]["warnings"]
    assert "non_lora_trainables.bin are not applied" in warning


def test_an_embedding_models_adapter_is_known_by_its_files(engine, folder):
    (folder / "config_sentence_transformers.json").write_text("{}")
    assert_refused(engine, folder, "can embed, but not generate")


def test_an_adapter_in_the_models_folder_is_not_passed_over_in_silence(tiny, model, caplog):
    shutil.copy(tiny.adapters / "q-v" / "adapter_config.json", model)
    assert locate_model(str(model)) == model
    assert "also holds an adapter, which is not applied" in caplog.text
