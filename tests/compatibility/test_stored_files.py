"""Each release's files are served by a real Triton, which answers that release's calls."""

import os
import subprocess

import pytest

from tests.compatibility import release
from tests.compatibility.release import ADAPTER, KEYS
from tests.support.engines import GREEDY
from tests.support.judge import Judge
from tests.support.server import LORAPLEX, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stored(home):
    with release.serve(home) as server:
        yield server


def test_the_pushed_adapter_gives_pefts_answer(home, stored):
    judge, prompt = Judge(home / "model", home / "adapters"), [5, 60, 7]
    for model, name, meant in [
        ("stored", ADAPTER, ADAPTER),
        ("stored", "prod", ADAPTER),
        ("chat", "prod", ADAPTER),
        ("chat", "plain", None),
    ]:
        for scheme in ("grpc", "http"):
            with stored.client(scheme, model) as client:
                judge.check(meant, prompt, client.generate(prompt, name, max_tokens=6, **GREEDY))


def test_every_sampling_key_is_still_taken(recorded, stored):
    chat = [{"role": "user", "content": "fox"}]
    with stored.client(model="stored") as client:
        for key, value in release.read(recorded, "sampling").items():
            samples = client.generate_all(chat, ADAPTER, **{"max_tokens": 4, key: value})
            assert all(sample.finish_reason for sample in samples), key


def test_every_route_answers_as_it_did_and_every_metric_is_published(recorded, home, stored):
    for call in release.read(recorded, "calls"):
        answer = release.repeat(call, stored, home)
        assert answer["status"] == call["status"], call
        assert not {*call["shape"]} - {*answer["shape"]}, call["route"]
    wait_for(lambda: stored.metric("requests_total", model="stored-vllm"))
    for port, url in release.metrics_urls(stored).items():
        assert not {*release.read(recorded, "metrics")[port]} - release.metrics(url)


def test_the_commands_take_their_keys_from_the_environment(home, stored):
    def run(*words):
        command = [*LORAPLEX, *words, "--url", stored.gateway]
        return subprocess.check_output(command, env=os.environ | KEYS, text=True)

    assert run("adapters", "push", home / "adapters" / ADAPTER, "chat/copy").startswith("pushed")
    with stored.client(model="chat") as client:
        client.generate([5], "copy", max_tokens=1)
    wait_for(lambda: stored.metric("requests_total", adapter="copy"))
    assert "copy" in run("top", "--once", "--interval", "0.01")
    assert run("adapters", "remove", "chat/copy").startswith("removed")
