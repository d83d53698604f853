"""The TOML file, and the instance groups that it and the flags lead to. No server runs."""

import json

import pytest

from loraplex import InvalidArgumentError
from loraplex.launch.cli import main
from loraplex.launch.config_file import read_config_file
from loraplex.serving.placement import read_placement
from tests.support.server import free_port_flags


def read(tmp_path, text, encoding="utf-8", **flags):
    (tmp_path / "server.toml").write_text(text, encoding)
    return read_config_file(tmp_path / "server.toml", flags)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_paths_start_at_the_file_and_the_nearest_value_wins(tmp_path, encoding, newline):
    (tmp_path / "données" / "one").mkdir(parents=True)
    text = """
        server.grpc-port = 1
        defaults = { memory = "1MiB", threads = 2, max-queue = 5 }
        [models.a]
        model = "org/name"
        adapters = "données"
        max_queue = 6
        threads = 3
        aliases = { x = "données/one", y = "x", z = "" }
    """
    (model,), server = read(tmp_path, text.replace("\n", newline), encoding, threads="4")
    settings = model.settings
    assert (settings.memory, settings.max_queue, settings.threads) == (2**20, 6, 4)
    assert (settings.model, settings.adapters) == ("org/name", f"{tmp_path}/données")
    assert settings.adapter == (f"x={tmp_path}/données/one", "y=x", "z=")
    assert server == {"grpc_port": 1}


def test_an_adapters_name_wins_over_a_folder_beside_the_file(tmp_path):
    for folder in ("adapters/1", "1", "x"):
        (tmp_path / folder).mkdir(parents=True)
    aliases = 'aliases = { x = "1", y = "x", z = "./1" }'
    (model,), _ = read(tmp_path, f'[models.a]\nmodel = "m"\nadapters = "adapters"\n{aliases}')
    assert model.settings.adapter == ("x=1", "y=x", f"z={tmp_path}/1")


def test_models_on_one_device_share_it_by_default(tmp_path):
    devices = ["cuda:0", "cuda:0,1", "cuda:2", "cpu", "cpu"]
    text = "".join(f'[models.m{i}]\nmodel = "m"\ndevice = "{d}"\n' for i, d in enumerate(devices))
    models, _ = read(tmp_path, text + "share = 0.9")
    assert [model.settings.share for model in models] == [0.5, 0.5, 1, 0.5, 0.9]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no [models.NAME] table"),
        ("[models.a\n", "line 1"),
        ('model = "m"', "'model' belongs under"),
        ('[[models]]\nmodel = "m"', "'models' must be a table"),
        ("[models.a]", "[models.a]: the setting 'model' is required"),
        ('[models.qwen2.5]\nmodel = "m"', "A name with a dot needs quotes"),
        ('[models.a]\nmodel = "m"\nmemroy = 1', "[models.a]: unknown setting 'memroy'"),
        ("[models.a]\nmodel = 7", "model must be a string"),
        ('[models.a]\nmodel = "m"\nmax-queue = 1\nmax_queue = 2', "one key twice"),
        ('[models.a]\nmodel = "m"\ninstances = true', "instances must be 1 or more"),
        ('[models.a]\nmodel = "m"\nload = "no"', "load must be true or false"),
        ('[models.a]\nmodel = "m"\nload = false', "needs --model-control"),
        ('[models.a]\nmodel = "m"\nqueue_delay_ms = -1', "queue-delay-ms must be"),
        ('[models.a]\nmodel = "m"\naliases = ["x"]', "'aliases' must be a table"),
        ('[models.a]\nmodel = "m"\naliases.x = 1', "aliases must be a string"),
        ('[models.a]\nmodel = "m"\nadapters = "absent"', "absent does not exist"),
        ('[models.a]\nmodel = "m"\ndevice = "cuda:0"\ntensor_parallel = 2', "GPUs 2 at a time"),
        ('server.port = 1\n[models.a]\nmodel = "m"', "[server] has no key 'port'"),
        ('server.model_control = "false"\n[models.a]\nmodel = "m"', "must be true or false"),
    ],
)
def test_a_bad_file_is_named_before_anything_starts(tmp_path, capsys, text, message):
    (tmp_path / "server.toml").write_text(text)
    assert main(["serve", "--config", str(tmp_path / "server.toml"), *free_port_flags()]) == 1
    assert message in capsys.readouterr().err


def test_a_file_that_cannot_be_read_and_flags_that_clash(tmp_path, capsys):
    (tmp_path / "wide.toml").write_text("[models.a]", "utf-16")
    for words, message in [
        (["--config", tmp_path / "absent.toml"], "cannot read"),
        (["--config", tmp_path / "wide.toml"], "is not UTF-8"),
        (["model", "--config", "x"], "either MODEL"),
        (["--name", "a", "--config", "x"], "either MODEL"),
        ([], "either MODEL"),
    ]:
        assert main(["serve", *map(str, words)]) == 1
        assert message in capsys.readouterr().err


def test_init_writes_each_models_own_group_and_batcher(tmp_path):
    text = """
        [models.a]
        model = "m"
        device = "cuda:4,5,6,7"
        tensor_parallel = 2
        queue_delay_ms = 2.5
        [models.b]
        model = "m"
        device = "cuda:1"
        instances = 3
    """
    (tmp_path / "server.toml").write_text(text)
    assert main(["init", "--config", str(tmp_path / "server.toml"), "-o", str(tmp_path)]) == 0
    a, b = ((tmp_path / name / "config.pbtxt").read_text() for name in "ab")
    for part in ("{ count: 2 kind: KIND_MODEL }", '"cuda:4,5,6,7"', "delay_microseconds: 2500 }"):
        assert part in a
    assert "{ count: 3 kind: KIND_GPU gpus: [ 1 ] }" in b


def place(kind, count, index, num_gpus, **parameters):
    config = {
        "model_transaction_policy": {"decoupled": True},
        "max_batch_size": 1,
        "instance_group": [{"name": "m_0", "kind": f"KIND_{kind}", "count": count, "gpus": [0]}],
        "parameters": {k: {"string_value": v} for k, v in (parameters | {"model": "m"}).items()},
    }
    args = {
        "model_config": json.dumps(config),
        "model_repository": "/absent",
        "model_name": "m",
        "model_instance_name": f"m_0_{index}",
        "model_instance_kind": kind,
        "model_instance_device_id": "0",
    }
    placement = read_placement(args, num_gpus)
    return placement.device, placement.sharers


def test_instances_take_the_gpus_in_turn():
    found = [place("MODEL", 3, i, 5, tensor_parallel="2") for i in range(3)]
    assert found == [("cuda:0,1", 2), ("cuda:2,3", 1), ("cuda:0,1", 2)]
    assert place("MODEL", 2, 1, 8, tensor_parallel="2", device="cuda:4,5,6,7") == ("cuda:6,7", 1)
    assert place("MODEL", 2, 1, 0, tensor_parallel="2") == ("cpu", 2)
    with pytest.raises(InvalidArgumentError, match="needs an instance_group of KIND_MODEL"):
        place("GPU", 1, 0, 2, tensor_parallel="2")
