"""An engine, while its adapters get new versions and aliases."""

import pytest

from loraplex import Engine, Request, Settings
from loraplex.admin.store import Store
from loraplex.registry.folder import FolderRegistry
from tests.support.engines import GREEDY
from tests.support.stores import push, roll_back, set_alias


@pytest.fixture
def tiny(zoo):
    return zoo["llama"]


@pytest.fixture
def store(tiny, tmp_path):
    push(store := Store(FolderRegistry(tmp_path), 1), "a", tiny.adapters / "full")
    return store


@pytest.fixture
def engine(tiny, store, tmp_path):
    with Engine(
        Settings(str(tiny.model), str(tmp_path), pin=["a"], memory="4MiB", threads=1)
    ) as engine:
        yield engine


def request(name, count=3, **more):
    return Request(input_ids=[5], adapter=name, sampling={"max_tokens": count, **GREEDY}, **more)


def test_a_running_request_ends_on_its_version_and_a_pin_moves_on(tiny, store, engine):
    engine.submit(running := request("a", 40, stream=True))
    while not (updates := engine.step()):
        pass
    for number, source in enumerate(("wide", "q-v"), 2):
        push(store, "a", tiny.adapters / source)
        ((answer,),) = engine.generate([request("a")])
        tiny.judge.check(source, [5], answer)
        assert answer.adapter_version == f"a@{number}"
    while not updates[-1].final:
        updates += engine.step()
    whole, *later = (update.outputs[0] for update in updates if update.request is running)
    for output in later:
        whole.extend(output)
    tiny.judge.check("full", [5], whole)
    (entry,) = engine.adapters()
    assert (entry["pinned"], entry["versions"], whole.adapter_version) == (True, [3], "a@1")
    engine.step(0)
    assert engine.info()["resident_adapters"] == 1


def test_an_alias_may_be_a_mix_or_the_base_and_names_nothing_hidden(tiny, tmp_path, engine):
    store = Store(FolderRegistry(tmp_path), 9)
    push(store, "a", tiny.adapters / "q-v")
    roll_back(store, "a")
    set_alias(store, "mix", {"a:0.7+a@2:0.3": 1})
    set_alias(store, "off", {"": 1})
    asked = [request("mix"), request("off"), request("mix", adapter_patterns=["mix"])]
    (mix,), (off,), (hidden,) = engine.generate(asked)
    tiny.judge.check("full:0.7+q-v:0.3", [5], mix)
    tiny.judge.check(None, [5], off)
    assert (mix.adapter_version, hidden.adapter_version) == ("a@1:0.7+a@2:0.3", "")
    assert engine.inspector.adapters(None, ["mix"]) == [{"name": "mix", "tier": "alias"}]
