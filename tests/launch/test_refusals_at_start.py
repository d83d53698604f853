"""What an engine says at start-up of the adapters that it would refuse."""

import itertools
import json
import logging
import shutil
import threading

import pytest

from loraplex import Engine, InvalidArgumentError, Settings
from loraplex.adapters.cache.resolver import AdapterResolver
from loraplex.engine import adapter_check
from loraplex.launch.cli import main
from loraplex.serving.placement import read_placement
from tests.support.server import HANG_SECONDS, LORAPLEX, Server


def start(model, adapters, check, memory="1MiB"):
    settings = Settings(model, adapters, memory=memory, kernels="reference", check_adapters=check)
    return Engine(settings, "cpu")


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.fixture
def mixed(zoo, tmp_path):
    """Four good adapters, five that only their weights show to be another model's, and one cut."""
    tiny = zoo["llama"].copy(tmp_path)
    for number in range(5):
        shutil.copytree(zoo["qwen3"].adapters / "q-v", tiny.adapters / f"other-{number}")
    cut = shutil.copytree(tiny.adapters / "full", tiny.adapters / "cut")
    with (cut / "adapter_model.safetensors").open("r+b") as file:
        file.truncate(5000)
    return tiny


def test_refusals_are_counted_and_grouped_and_nothing_is_kept(mixed, caplog):
    with start(mixed.model, mixed.adapters, "warn") as engine:
        assert (engine.info()["adapter_loads"], engine.info()["host_cache_bytes"]) == (0, 0)
    summary, others, cut = warnings(caplog)
    assert summary == "6 of 10 adapters are refused"
    assert others.startswith("  'other-0', 'other-1', 'other-2' and 2 more: ")
    assert "is [120, 1], where" in others
    assert cut.startswith("  'cut': adapter_model.safetensors is cut off")


def test_strict_fails_on_a_refusal_and_only_then(zoo, mixed, caplog):
    with pytest.raises(InvalidArgumentError, match=r"^6 of 10 adapters are refused.*--strict"):
        start(mixed.model, mixed.adapters, "strict")
    caplog.clear()
    start(mixed.model, zoo["llama"].adapters, "strict").close()
    start(mixed.model, mixed.adapters, None).close()
    assert not warnings(caplog)


def test_an_adapter_that_would_fill_the_pool_counts(zoo, caplog):
    start(zoo["llama"].model, zoo["llama"].adapters, "warn", memory="64KiB").close()
    assert "'wide': it would leave no room in the pool" in warnings(caplog)[1]


class Many(AdapterResolver):
    def names(self):
        return [f"a{number}" for number in range(100_000)]

    def source(self, name):
        raise InvalidArgumentError(f"reason {'abcdefgh'[int(name[1:]) % 8]}\nfor {name!r}" * 99)


def test_time_bounds_the_reading_and_the_output_is_bounded(caplog):
    ticks = (count / 100 for count in itertools.count())
    adapter_check.AdapterCheck(Many(None, (), ()), None, 1, lambda: next(ticks)).warn()
    summary, *reasons, rest = warnings(caplog)
    assert summary.startswith("301 of 301 adapters are refused, in a sample of the 100000")
    assert len(reasons) == 5
    assert all(len(line) < 500 and line.isprintable() for line in reasons)
    assert "more, for other reasons" in rest


def test_a_slow_listing_does_not_hold_up_the_start(monkeypatch, caplog):
    listed = threading.Event()
    monkeypatch.setattr(Many, "names", lambda self: listed.wait() and ["a0"])
    monkeypatch.setattr(adapter_check, "_WAIT_SECONDS", 0)
    adapter_check.AdapterCheck(Many(None, (), ()), None, 1).warn()
    assert not warnings(caplog)
    late = [thread for thread in threading.enumerate() if thread.name == "loraplex-adapter-check"]
    listed.set()
    for thread in late:
        thread.join()
    assert warnings(caplog)[0] == "1 of 1 adapters is refused"


@pytest.mark.parametrize(("given", "first"), [("", "warn"), ("strict", "strict"), ("off", "off")])
def test_one_instance_of_a_model_checks(given, first):
    config = {
        "model_transaction_policy": {"decoupled": True},
        "max_batch_size": 1,
        "instance_group": [{"name": "m_0", "kind": "KIND_GPU", "count": 2, "gpus": [2, 3]}],
        "parameters": {"model": {"string_value": "m"}, "check_adapters": {"string_value": given}},
    }
    args = {"model_config": json.dumps(config), "model_repository": "/absent", "model_name": "m"}
    args["model_instance_kind"] = "GPU"
    checks = [
        read_placement(
            args | {"model_instance_name": name, "model_instance_device_id": gpu}, 4
        ).settings.check_adapters
        for gpu, name in itertools.product("23", ["m_0_0", "m_0_1"])
    ]
    assert checks == [first, "off", "off", "off"]


def test_strict_and_a_laxer_check_clash(capsys, tmp_path):
    assert main(["serve", str(tmp_path), "--strict", "--check-adapters=off"]) == 1
    assert "drop one" in capsys.readouterr().err


@pytest.mark.slow
def test_a_strict_serve_on_the_wrong_base_exits_with_the_reasons(zoo, tmp_path):
    text = f'model = "{zoo["gpt2"].model}"\nadapters = "{zoo["llama"].adapters}"\nmemory = "1MiB"'
    (tmp_path / "server.toml").write_text(f"server.strict = true\n[models.m]\n{text}")
    server = Server([*LORAPLEX, "serve", "--config", tmp_path / "server.toml", "--device=cpu"])
    try:
        assert server.process.wait(HANG_SECONDS) == 1
    finally:
        server.__exit__()
    *_, summary, reason, last = server.log.splitlines()
    assert summary == "warning: 4 of 4 adapters are refused"
    assert "and 1 more: its target_modules" in reason
    assert last.startswith("loraplex: 4 of 4 adapters are refused, and the check is strict")
    assert "Ready" not in server.log
