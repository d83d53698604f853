"""A full queue, stalled readers, two instances and input past the limits, on the real server."""

import asyncio
import contextlib
import json

import httpx
import pytest

from loraplex_client import InvalidArgumentError, NotFoundError, OverloadedError, UnavailableError
from loraplex_client.gateway import wire
from tests.support.engines import GREEDY
from tests.support.server import Server, wait_for

ENDLESS = {"prompt": [5], "n": 128, "max_tokens": 300, "ignore_eos": True}


@pytest.fixture(scope="module")
def narrow(tiny):
    flags = ["--max-queue=3", "--max-running=1", "--max-batch-tokens=1", "--memory=8MiB"]
    with Server.serve(tiny, *flags) as server:
        yield server
    assert "sesame" not in server.log


@pytest.fixture(scope="module")
def pair(tiny):
    """With a queue of 1, an idle instance would count as full while it tokenised a request."""
    flags = ["--instances=2", "--max-running=1", "--max-queue=2", "--max-batch-tokens=1"]
    with Server.serve(tiny, *flags, "--memory=16MiB") as server:
        yield server


def state(server):
    return server.metric("requests_running"), server.metric("requests_waiting")


@pytest.mark.slow
def test_a_full_queue_refuses_the_flooder_and_sheds_it_for_another(narrow, tiny):
    wait_for(lambda: state(narrow) == (0, 0))
    with contextlib.ExitStack() as stack, narrow.client() as client:
        flood = []
        for waiting in range(4):
            flood.append(
                stack.enter_context(narrow.raw_post("/v1/completions", ENDLESS | {"model": "q-v"}))
            )
            wait_for(lambda waiting=waiting: state(narrow) == (1, waiting))
        with pytest.raises(OverloadedError, match="3 requests are waiting"):
            client.generate([5], "q-v:0.5")
        body = {"model": "q-v", "prompt": "open sesame", "stream": True}
        url = f"{narrow.gateway}/v1/completions"
        reply = httpx.post(url, json=body, trust_env=False, timeout=60)
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")

        with pytest.raises(NotFoundError):
            client.generate([5], "nobody")
        assert client.info()["waiting"] >= 3 * ENDLESS["n"]  # it counts samples
        wait_for(lambda: narrow.metric("requests_total", outcome="UNAVAILABLE") >= 2)

        other = stack.enter_context(
            narrow.raw_post("/v1/completions", {"model": "full", "prompt": "a"})
        )
        assert flood[-1].recv(12) == b"HTTP/1.1 429"
        flood[0].close()
        assert other.recv(12) == b"HTTP/1.1 200"


@pytest.mark.slow
def test_a_deadline_ends_a_request_that_waits_or_runs(narrow):
    wait_for(lambda: state(narrow) == (0, 0))
    with narrow.client() as client, narrow.raw_post("/v1/completions", ENDLESS):
        wait_for(lambda: state(narrow) == (1, 0))
        with pytest.raises(UnavailableError, match="deadline"):
            client.generate("open sesame", timeout_s=0.2)
    with narrow.client() as client:
        with pytest.raises(UnavailableError, match="deadline"):
            client.generate_all(**ENDLESS, timeout_s=0.3)
        wait_for(lambda: client.info()["kv_pages"] == 0)


def test_stalled_readers_hold_up_no_one_and_keep_no_pages(server, tiny):
    large = ENDLESS | {"n": 8, "logprobs": 100}
    with server.client() as client, server.raw_post("/v1/completions", large | {"stream": True}):
        stalled = client.stream(**large)
        first = next(stalled)
        tiny.judge.check("full", [5], client.generate([5], "full", max_tokens=5, **GREEDY))
        wait_for(lambda: client.info()["kv_pages"] == 0, 120)
        assert len(first.token_ids) + sum(len(piece.token_ids) for piece in stalled) == 8 * 300


def test_the_gateway_drops_a_reader_that_stays_stalled(monkeypatch):
    monkeypatch.setattr(wire, "STALL_SECONDS", 0.05)
    made = []

    async def bodies():
        try:
            while True:
                made.append("body")
                yield {}
        finally:
            made.append("cancelled")

    async def send(message):
        await asyncio.sleep(3600 * (len(made) > 2))

    asyncio.run(wire.Answer(bodies(), stream=True)({}, lambda: asyncio.sleep(3600), send))
    assert made == ["body"] * 3 + ["cancelled"]


@pytest.mark.slow
def test_work_goes_to_the_instance_that_has_room(pair):
    wait_for(lambda: state(pair) == (0, 0))
    with pair.client() as client, client.stream(**ENDLESS) as long:
        next(long)
        for _ in range(8):
            client.generate([5], max_tokens=1, timeout_s=20)
        wait_for(lambda: client.info()["running"] == 0)
        wait_for(lambda: state(pair) == (1, 0))  # so none of them waited for `long` to end


@pytest.mark.slow
def test_an_instance_with_a_full_queue_gives_way_to_one_with_more_work(pair):
    wait_for(lambda: state(pair) == (0, 0))
    with contextlib.ExitStack() as stack:
        for n, expected in [(128, (1, 0)), (60, (2, 0)), *((1, (2, i)) for i in (1, 2, 3))]:
            stack.enter_context(pair.raw_post("/v1/completions", ENDLESS | {"n": n}))
            wait_for(lambda expected=expected: state(pair) == expected)


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("x" * (16 * 2**20 + 1), {}, "limit is 16 MiB"),
        ("x" * 2**20, {}, "too long"),
        ([{"role": "user", "content": ""}] * 10_001, {}, "limit is 10000"),
        (
            [{"role": "user", "content": "", "x": json.loads("[" * 101 + "]" * 101)}],
            {},
            "limit is 100",
        ),
        ("x", {"stop": ["x" * 2**20] * 5}, "limit is 4 MiB"),
        ("x", {"stop": ["x"] * 257}, "up to 256"),
        ("x", {"stop_token_ids": [5] * 1025}, "limit is 1024"),
        ("x", {"logit_bias": dict.fromkeys(range(2**16 + 1), 1)}, "limit is 65536"),
        ("x", {"n": 129}, "1 to 128"),
        ("x", {"logprobs": 101}, "0 to 100"),
        ("x", {"json_schema": {"title": "x" * 2**18}}, "262144"),
        ("x", {"adapter": "+".join(["full:1"] * 33)}, "more than 32 terms"),
        ("x", {"adapter": " " * 4000 + ":"}, "neither"),
        ("x", {"adapter_patterns": ["*"] * 1025}, "up to 1024"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_input_past_a_limit_is_refused_with_the_limit(server, prompt, options, words):
    with server.client() as client, pytest.raises(InvalidArgumentError, match=words):
        client.generate_all(prompt, **options)
