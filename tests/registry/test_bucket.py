"""Adapters in a real S3 server."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from loraplex import (
    Engine,
    InvalidArgumentError,
    NotFoundError,
    Request,
    Settings,
    UnavailableError,
)
from loraplex.admin.store import Store
from loraplex.launch.cli import main
from loraplex.registry import objects
from loraplex.registry.opening import open_registry
from tests.support.engines import GREEDY
from tests.support.s3 import BUCKET, S3
from tests.support.server import Server, wait_for
from tests.support.stores import push, roll_back, set_alias
from tests.support.tiny import Tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny(zoo):
    return zoo["llama"]


@pytest.fixture(scope="module")
def s3(tmp_path_factory, tiny):
    with S3(tmp_path_factory.mktemp("s3") / "data") as s3, pytest.MonkeyPatch.context() as patch:
        for name, value in s3.env.items():
            patch.setenv(name, value)
        s3.upload(tiny.adapters, "plain")
        yield s3


@pytest.fixture
def settings(s3, tiny, tmp_path):
    def settings(prefix, cache="cache", **more):
        own = {"disk_cache_dir": str(tmp_path / cache), "memory": "8MiB", "threads": 1}
        return Settings(str(tiny.model), f"{BUCKET}/{prefix}", **own | more)

    return settings


def ask(engine, name):
    request = Request(input_ids=[5], adapter=name, sampling={"max_tokens": 3, **GREEDY})
    return engine.generate([request])[0][0]


def cached_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob(".sealed/*/*"))


def test_plain_objects_equal_peft_within_a_bounded_cache(tiny, settings, tmp_path):
    names = ["full", "wide", "team/mlp", "q-v"]
    sizes = [
        sum(x.stat().st_size for x in (tiny.adapters / name).glob("adapter_*")) for name in names
    ]
    with Engine(settings("plain", disk_cache=max(sizes) + min(sizes))) as engine:
        assert cached_bytes(tmp_path / "cache") == 0
        assert {x["name"]: x["tier"] for x in engine.adapters()} == dict.fromkeys(names, "bucket")
        for name in names * 2:
            tiny.judge.check(name, [5], ask(engine, name))
            assert 0 < cached_bytes(tmp_path / "cache") <= max(sizes) + min(sizes)
        tiny.judge.check("full:0.5+wide:1", [5], ask(engine, "full:0.5+wide:1"))
        for name in ("nobody", "team", "full@1", "a#b?c", "é %2F"):
            with pytest.raises(NotFoundError):
                ask(engine, name)


@pytest.mark.parametrize("limit", ["max_adapter_bytes", "disk_cache"])
def test_sizes_are_checked_before_any_download(settings, monkeypatch, limit):
    monkeypatch.setattr(objects.Objects, "download", lambda *_: pytest.fail("it was fetched"))
    flag = limit.replace("_", "[-_]")
    with (
        Engine(settings("plain", **{limit: 20_000})) as engine,
        pytest.raises(InvalidArgumentError, match=flag),
    ):
        ask(engine, "full")


def test_replicas_agree_on_versions_and_aliases(tiny, s3, settings):
    s3.upload(tiny.adapters / "q-v", "shared/a")
    one, other = (Store(open_registry(settings("shared", cache)), 20) for cache in "12")
    with Engine(settings("shared", "3")) as engine:
        tiny.judge.check("q-v", [5], ask(engine, "a"))
        assert push(one, "a", tiny.adapters / "full") == 2
        tiny.judge.check("full", [5], ask(engine, "a"))
        set_alias(other, "prod", {"a@2": 1})
        assert roll_back(other, "a") == 1
        assert [ask(engine, name).adapter_version for name in ("a", "prod")] == ["a@1", "a@2"]
        with ThreadPoolExecutor(6) as pool:
            assert sorted(pool.map(push, [one, other] * 3, ["a"] * 6, "uvwxyz")) == [*range(3, 9)]
        assert len(one.registry.history("a").versions) == 8
        set_alias(one, "prod", None)
        asyncio.run(other.remove("a"))
        with pytest.raises(NotFoundError):
            ask(engine, "a")
        assert engine.adapters() == []


def test_cached_adapters_go_on_while_the_store_is_down(tiny, s3, settings, monkeypatch):
    monkeypatch.setattr("loraplex.registry.bucket.BucketRegistry.lag_seconds", 0)
    store = Store(open_registry(settings("down", "writer")), 5)
    for name, source in (("a", "full"), ("cold", "q-v")):
        push(store, name, tiny.adapters / source)
    set_alias(store, "prod", {"a@1": 1})
    with Engine(settings("down")) as engine:
        ask(engine, "prod")
        s3.process.send_signal(signal.SIGSTOP)  # which is worse than refusing connections
        try:
            tiny.judge.check("full", [5], ask(engine, "prod"))
            with pytest.raises(UnavailableError, match="not cached"):
                ask(engine, "cold")
        finally:
            s3.stop()
        with Engine(settings("down")) as restarted:
            tiny.judge.check("full", [5], ask(restarted, "prod"))
        s3.start()
        request = Request(input_ids=[5], adapter="cold", sampling={"max_tokens": 1})
        wait_for(lambda: isinstance(engine.generate([request], return_exceptions=True)[0], list))


def test_a_server_takes_pushes_into_its_bucket(tiny, s3, tmp_path):
    flags = ["--admin-key=admin", f"--disk-cache-dir={tmp_path}", "--memory=4MiB"]
    with (
        Server.serve(Tiny(tiny.model, f"{BUCKET}/served"), *flags) as server,
        server.client() as client,
    ):
        for source in ("q-v", "wide"):
            words = ["adapters", "push", str(tiny.adapters / source), "a", "--url", server.gateway]
            assert main([*words, flags[0]]) == 0
            tiny.judge.check(source, [5], client.generate([5], "a", max_tokens=3, **GREEDY))
        tiny.judge.check("q-v", [5], client.generate([5], "a@1", max_tokens=3, **GREEDY))


def test_an_unknown_kind_of_url_is_named(tiny):
    with pytest.raises(InvalidArgumentError, match="starts with s3://"):
        open_registry(Settings(str(tiny.model), "ftp://bucket/a"))
