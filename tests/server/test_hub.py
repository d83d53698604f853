"""Adapters from a stand-in hub on loopback, and live changes on two instances."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from loraplex_client import NotFoundError, UnavailableError
from tests.support.engines import GREEDY
from tests.support.hub import Hub
from tests.support.server import Server

REPOS = {"good/full": "full", "good/q-v": "q-v", "private/wide": "wide"}


@pytest.fixture(scope="module")
def hub(tiny):
    with Hub({repo: tiny.adapters / name for repo, name in REPOS.items()}) as hub:
        hub.refusals["good/broken"] = (400, None)
        yield hub


@pytest.fixture(scope="module")
def served(tiny, hub, tmp_path_factory):
    home = tmp_path_factory.mktemp("hub")
    live = tiny.copy(home)
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(home)}
    flags = ["--allow-hub", "good/*", "--adapter", "mine=private/wide", "--instances", "2"]
    flags += ["--adapter", "stable=run1/checkpoint-2"]
    with Server.serve(live, *flags, "--pin", "q-v", env=env) as server, server.client() as client:
        assert not hub.asked
        yield live, client


def assert_is(client, tiny, name, original):
    """Asked often enough at once to reach both instances."""
    with ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(client.generate, [5], name, max_tokens=4, **GREEDY) for _ in range(16)]
        for job in jobs:
            tiny.judge.check(original, [5], job.result())


def test_only_allowed_and_named_hub_adapters_are_fetched(tiny, hub, served):
    _, client = served
    for name in ("private/wide", "good/a/b"):
        with pytest.raises(NotFoundError):
            client.generate([5], name)
    assert not hub.asked
    assert_is(client, tiny, "good/full", "full")
    assert_is(client, tiny, "good/q-v:0.5+mine:2", "q-v:0.5+wide:2")
    with pytest.raises(NotFoundError, match="'good/absent', here or on the hub"):
        client.generate([5], "good/absent")
    with pytest.raises(UnavailableError, match="could not download adapter 'good/broken'"):
        client.generate([5], "good/broken")


def test_an_alias_is_served_once_its_folder_appears(tiny, served):
    live, client = served
    with pytest.raises(NotFoundError, match="may be a folder or a hub id") as caught:
        client.generate([5], "stable")
    assert str(Path.cwd() / "run1/checkpoint-2") in str(caught.value)
    shutil.copytree(tiny.adapters / "full", live.adapters / "run1/checkpoint-2")
    assert_is(client, tiny, "stable", "full")


def test_the_hub_is_off_by_default(client):
    with pytest.raises(NotFoundError, match=r"^no adapter 'good/full'$"):
        client.generate([5], "good/full")


def test_changes_reach_every_instance_within_two_seconds(tiny, served):
    live, client = served
    shutil.copytree(tiny.adapters / "full", live.adapters / "x")
    assert_is(client, tiny, "x", "full")
    shutil.copytree(tiny.adapters / "wide", live.adapters / "x", dirs_exist_ok=True)  # old times
    time.sleep(2)
    assert_is(client, tiny, "x", "wide")
    shutil.rmtree(live.adapters / "x")
    for _ in range(4):
        with pytest.raises(NotFoundError):
            client.generate([5], "x")
