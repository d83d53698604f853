"""Adapters and models from a stand-in hub that is up, down or guarded."""

import shutil

import huggingface_hub
import pytest

from loraplex import InvalidArgumentError, NotFoundError, UnavailableError
from loraplex.adapters.cache.hub import download_adapter
from loraplex.launch.cli import main
from loraplex.loading.download import locate_model
from tests.support.engines import greedy, make_engine
from tests.support.hub import Hub
from tests.support.tiny import Tiny

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    adapter = shutil.copytree(tiny.adapters / "q-v", tmp_path / "adapter")
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    model = shutil.copytree(tiny.model, tmp_path / "model")
    (model / "eval_results.json").write_text("{}")
    with Hub({"org/adapter": adapter, "org/model": model}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


@pytest.fixture(params=["unreachable", "failing", "offline"])
def cut_off(request, hub, monkeypatch):
    return {
        "unreachable": hub.server_close,
        "failing": lambda: hub.refusals.update(dict.fromkeys(hub.repos, (503, None))),
        "offline": lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
    }[request.param]


def assert_is(engine, tiny, name, original):
    tiny.judge.check(original, [5], engine.generate([greedy([5], name, 2)])[0][0])


def test_the_cache_serves_when_the_hub_does_not(tiny, hub, cut_off):
    folder = download_adapter("org/adapter")
    locate_model("org/model")
    cut_off()
    assert (
        download_adapter("org/adapter") == download_adapter(f"org/adapter@{hub.commit}") == folder
    )
    assert (folder / "chat_template.jinja").exists()
    with make_engine(Tiny("org/model", None), allow_hub=["org/*"]) as engine:
        assert_is(engine, tiny, "org/adapter", "q-v")


def test_what_is_not_cached_fails_without_retries(hub, cut_off):
    cut_off()
    with pytest.raises(UnavailableError, match=r"not in the cache: .*(HF_ENDPOINT|HF_HUB_OFFLINE)"):
        download_adapter("org/adapter")
    with pytest.raises(NotFoundError, match="is not a folder, is not in the hub's cache"):
        locate_model("org/model")
    assert len(hub.asked) <= 2


def test_a_cache_that_peft_and_transformers_filled_will_do(hub, caplog):
    for name in ("adapter_config.json", WEIGHTS):
        path = huggingface_hub.hf_hub_download("org/adapter", name, endpoint=hub.url)
    model = huggingface_hub.snapshot_download(
        "org/model", endpoint=hub.url, ignore_patterns="eval_results.json"
    )
    hub.server_close()
    assert str(download_adapter("org/adapter") / WEIGHTS) == path
    assert "whether org/adapter has a tokenizer" in caplog.text
    assert str(locate_model("org/model")) == model


def test_a_model_cached_without_its_weights_is_not_called_malformed(hub):
    locate_model("org/model", weights=False)
    hub.server_close()
    with pytest.raises(NotFoundError, match="not in the hub's cache with its weights"):
        locate_model("org/model")


def test_an_interrupted_download_leaves_the_cached_version_in_use(tiny, hub):
    first = download_adapter("org/adapter")
    hub.repos["org/adapter"], hub.commit = tiny.adapters / "wide", "2" * 40
    hub.refusals[WEIGHTS] = (400, None)
    assert download_adapter("org/adapter") == first
    hub.refusals.clear()
    second = download_adapter("org/adapter")
    hub.server_close()
    assert download_adapter("org/adapter") == second == first.with_name(hub.commit)


def test_sizes_are_checked_before_any_download(tiny, hub):
    with make_engine(tiny, allow_hub=["org/*"], max_adapter_bytes=1000) as engine:
        message = rf"'org/adapter' is refused: its {WEIGHTS} has .* \(max_adapter_bytes\)"
        with pytest.raises(InvalidArgumentError, match=message):
            engine.generate([greedy([5], "org/adapter")])
    assert hub.asked
    assert not hub.sent


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        ((401, "GatedRepo"), "is gated"),
        ((403, "GatedRepo"), "is gated"),
        ((401, "RepoNotFound"), "is private"),
        ((403, None), "denies access"),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("fetch", "repo"), [(download_adapter, "org/adapter"), (locate_model, "org/model")]
)
def test_a_guarded_repository_names_the_token(hub, fetch, repo, refusal, cause):
    hub.refusals[repo] = refusal
    with pytest.raises(NotFoundError, match=f"{cause}.*HF_TOKEN"):
        fetch(repo)


@pytest.mark.parametrize(
    ("hub_id", "cause"),
    [("org/adapter@v9", "no such revision"), ("org/model", "has no adapter_config.json")],
)
def test_a_repository_that_is_there_is_not_called_missing(hub, hub_id, cause):
    with pytest.raises(NotFoundError, match=cause):
        download_adapter(hub_id)


@pytest.mark.parametrize("place", ["adapters", "."])
def test_an_alias_waits_for_its_folder(tiny, hub, tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / place / "run1/checkpoint-2"
    aliases = ["stable=run1/checkpoint-2", "again=stable", "shadowed=org/adapter"]
    with make_engine(tiny.copy(tmp_path), adapter=aliases) as engine:
        with pytest.raises(NotFoundError, match="may be a folder or a hub id") as caught:
            engine.generate([greedy([5], "stable")])
        assert str(folder) in str(caught.value)
        assert "the hub does not offer it" in str(caught.value)
        shutil.copytree(tiny.adapters / "full", folder)
        for name in ("stable", "again"):
            assert_is(engine, tiny, name, "full")

        assert_is(engine, tiny, "shadowed", "q-v")
        shutil.copytree(tiny.adapters / "wide", tmp_path / place / "org/adapter")
        assert_is(engine, tiny, "shadowed", "wide")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("{}/absent", "{}/absent does not exist. Name a folder that holds an adapter_config.json"),
        ("absent", "{}/absent does not exist"),
        ("run1/absent", "there is no folder {}/run1/absent. As a hub id: no adapter"),
        (f"adapter/{WEIGHTS}", "is a file"),
        (".", "has no adapter_config.json. Name one of the adapters in it, such as {}/adapter"),
        ("model", "It holds a whole model"),
    ],
)
def test_check_says_what_it_looked_for(tiny, hub, tmp_path, monkeypatch, capsys, name, words):
    monkeypatch.chdir(tmp_path)
    assert main(["check", name.format(tmp_path), "--model", str(tiny.model)]) == 1
    assert words.format(tmp_path) in capsys.readouterr().err
