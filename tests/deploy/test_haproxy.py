"""The shipped haproxy.cfg, in a real HAProxy."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections import Counter
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
import pytest

from tests.deploy.traffic import ADAPTERS, DEPLOY, PATIENCE, complete, completion, connect, scrape
from tests.support.server import Server, reusable, wait_for

pytestmark = pytest.mark.slow

REPLICA = "x-loraplex-replica"
BOTH = {"replica1", "replica2"}
# JSON's own white space, which takes a body past HAProxy's buffer.
PADDING = b" " * 2**20


class Proxy(NamedTuple):
    http: httpx.Client  # one connection, so that no request overlaps the end of the last
    process: psutil.Process

    def open(self):
        return contextlib.closing(HTTPConnection("127.0.0.1", self.http.base_url.port, PATIENCE))


@contextlib.contextmanager
def haproxy(*ports):
    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
    program = shutil.which("haproxy", path=path)
    assert program, "HAProxy is missing: run `make .venv/deploy-tools`"
    env = {f"LORAPLEX_REPLICA_{i}": f"127.0.0.1:{port}" for i, port in enumerate(ports, 1)}
    # HAProxy inherits the listener, so no other test can take its port and nothing need wait.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(
            [program, "-db", "-f", DEPLOY / "haproxy.cfg"],
            env=os.environ | env | {"LORAPLEX_LISTEN": f"fd@{listener.fileno()}"},
            pass_fds=[listener.fileno()],
        )
    try:
        with connect(url) as http:
            yield Proxy(http, psutil.Process(process.pid))
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def mock_replica(answer):
    """Healthy, and hands each POST to `answer`. For moments that a real one cannot be held in."""

    class Handler(BaseHTTPRequestHandler):
        timeout = PATIENCE

        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            answer(self)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def second(zoo):
    with reusable(lambda: Server.serve(zoo["llama"], "--memory", "8MiB")) as running:
        yield running


@pytest.fixture
def replicas(server, second):
    return {"replica1": server, "replica2": second()}


@pytest.fixture
def proxy(replicas):
    with haproxy(*(server.openai_port for server in replicas.values())) as proxy:
        yield proxy


def homes(proxy):
    return {x: complete(proxy.http, x).raise_for_status().headers[REPLICA] for x in ADAPTERS}


def served(server):
    counts = Counter()
    for sample in scrape(f"http://127.0.0.1:{server.metrics_port}"):
        if sample.name == "loraplex_requests_total":
            counts[sample.labels["adapter"]] += sample.value
    return counts


def padded(model, *, model_first):
    body = json.dumps(completion(model)).encode()
    return body[:-1] + PADDING + b"}" if model_first else b"{" + PADDING + body[1:]


def test_each_adapter_stays_on_one_replica_and_both_are_used(proxy, replicas):
    before = {name: served(replica) for name, replica in replicas.items()}
    first = homes(proxy)
    assert set(first.values()) == BOTH
    for adapter in ADAPTERS:
        for length in range(1, 6):
            # The prompt comes first, so that hashing the body's start would not do.
            body = {"prompt": None} | completion(adapter, prompt=[9] * length)
            response = proxy.http.post("/v1/completions", json=body).raise_for_status()
            assert response.headers[REPLICA] == first[adapter]
    for adapter, home in first.items():
        wait_for(lambda a=adapter, h=home: served(replicas[h])[a] >= before[h][a] + 6, PATIENCE)


def test_a_stream_has_the_whole_answer(proxy):
    whole = complete(proxy.http, "full", max_tokens=40)
    body = completion("full", max_tokens=40, stream=True)
    with proxy.http.stream("POST", "/v1/completions", json=body) as response:
        *events, last = (line.removeprefix("data: ") for line in response.iter_lines() if line)
    assert (last, response.headers[REPLICA]) == ("[DONE]", whole.headers[REPLICA])
    text = "".join(json.loads(event)["choices"][0]["text"] for event in events)
    assert text == whole.json()["choices"][0]["text"] != ""


@pytest.mark.parametrize("model_first", [True, False])
def test_a_body_past_the_buffer_is_served_and_is_hashed_if_model_comes_early(proxy, model_first):
    usual, body = complete(proxy.http, "full"), padded("full", model_first=model_first)
    responses = [proxy.http.post("/v1/completions", content=body) for _ in range(20)]
    assert all(response.json()["choices"] == usual.json()["choices"] for response in responses)
    used = {response.headers[REPLICA] for response in responses}
    assert used == ({usual.headers[REPLICA]} if model_first else BOTH)


def test_a_request_with_no_model_gets_the_gateways_answer(proxy):
    assert set(ADAPTERS) <= {card["id"] for card in proxy.http.get("/v1/models").json()["data"]}
    refusal = proxy.http.post("/v1/completions", content=b'{"model": ')
    assert refusal.status_code == 400
    assert "not valid JSON" in refusal.json()["error"]["message"]


def test_a_busy_adapter_spills_over(proxy, replicas):
    ports, body = {x.openai_port for x in replicas.values()}, padded("full", model_first=True)

    def num_passed_on():
        peers = [x.raddr for x in proxy.process.net_connections() if x.status == "ESTABLISHED"]
        return sum(peer.port in ports for peer in peers)

    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(proxy.open()) for _ in range(10)]
        for call in calls:  # each stays open for want of its last byte
            call.request("POST", "/v1/completions", body[:-1], {"content-length": len(body)})
        wait_for(lambda: num_passed_on() >= len(calls), PATIENCE)
        for call in calls:
            call.send(body[-1:])
        responses = [call.getresponse() for call in calls]
        assert {response.status for response in responses} == {200}
        assert {response.headers[REPLICA] for response in responses} == BOTH


def test_no_request_fails_after_a_replica_is_lost(proxy, replicas):
    assert set(homes(proxy).values()) == BOTH
    replicas["replica2"].process.terminate()
    replicas["replica2"].process.wait(PATIENCE)
    for _ in range(5):
        assert set(homes(proxy).values()) == {"replica1"}


@pytest.mark.parametrize(
    "reply",
    [b"HTTP/1.1 503 Restarting\r\ncontent-length: 0\r\n\r\n", b""],
    ids=["503", "hang-up"],
)
def test_a_replica_that_fails_while_it_passes_for_healthy_costs_no_request(server, reply):
    refused = []

    def refuse(call):
        refused.append(call.path)
        call.wfile.write(reply)

    with mock_replica(refuse) as port, haproxy(server.openai_port, port) as proxy:
        assert set(homes(proxy).values()) == {"replica1"}
    assert refused


def test_an_event_arrives_before_the_next_is_made():
    was_read = threading.Event()

    def stream(call):
        call.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\none\n\r\n")
        if was_read.wait(PATIENCE):
            call.wfile.write(b"4\r\ntwo\n\r\n0\r\n\r\n")

    with (
        mock_replica(stream) as port,
        haproxy(port, port) as proxy,
        proxy.http.stream("POST", "/v1/completions", json=completion("full")) as response,
    ):
        lines = response.iter_lines()
        assert next(lines) == "one"
        was_read.set()
        assert list(lines) == ["two"]


def test_the_replica_hears_that_a_caller_has_left():
    arrived, left = threading.Event(), threading.Event()

    def stay_silent(call):
        arrived.set()
        with contextlib.suppress(ConnectionResetError):
            call.rfile.read()
        left.set()

    with mock_replica(stay_silent) as port, haproxy(port, port) as proxy:
        with proxy.open() as call:
            call.request("POST", "/v1/completions", json.dumps(completion("full")))
            assert arrived.wait(PATIENCE)
        assert left.wait(PATIENCE)
