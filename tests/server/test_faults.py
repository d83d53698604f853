"""`serve` when its children die or hang, and when it is told to stop."""

import contextlib
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch

from loraplex.errors import LoraplexError, shortage_remedy
from loraplex.launch import probe, supervisor, triton_binary
from loraplex.launch.cli import main
from loraplex_client import UnavailableError
from tests.support.engines import GREEDY
from tests.support.server import Footprint, Server, are_gone, wait_for

# With one token in a step, it runs for far longer than any test.
SLOW, ENDLESS = (
    ["--max-batch-tokens=1", "--memory=8MiB"],
    {"n": 128, "max_tokens": 300, "ignore_eos": True},
)


def engine_of(client, rank=0):
    return psutil.Process(client.info()["ranks"][rank]["pid"])


def gateway_of(server):
    children = psutil.Process(server.process.pid).children()
    return next(child for child in children if "gateway" in "".join(child.cmdline()[-1:]))


def check_service(server, tiny):
    def answers():
        with contextlib.suppress(httpx.TransportError):
            body = {"model": "full", "prompt": "a"}
            url = f"{server.gateway}/v1/completions"
            return httpx.post(url, json=body, trust_env=False, timeout=60).is_success

    wait_for(answers, 120)
    with server.client() as client:
        tiny.judge.check("full", [5], client.generate([5], "full", max_tokens=3, **GREEDY))


@pytest.mark.parametrize(
    ("flags", "faults"),
    [
        (
            [],
            [
                (0, signal.SIGKILL, "an engine process died"),
                (0, signal.SIGSTOP, "an engine is hung"),
            ],
        ),
        (
            ["--tensor-parallel=2"],
            [(1, signal.SIGKILL, "rank 1 died"), (1, signal.SIGSTOP, "an engine is hung")],
        ),
    ],
    ids=["engine", "rank"],
)
def test_a_dead_or_hung_engine_fails_its_streams_and_comes_back(tiny, flags, faults):
    with Server.serve(tiny, *SLOW, "--step-timeout=8", *flags) as server:
        for count, (rank, number, words) in enumerate(faults, 1):
            with server.client() as client, server.openai() as ai:
                before = len(server.log)
                footprint, victim = Footprint(server), engine_of(client, rank)
                direct = client.stream([5], **ENDLESS)
                next(direct)
                fronted = ai.completions.create(
                    model="q-v", prompt=[5], stream=True, extra_body=ENDLESS
                )
                victim.send_signal(number)
                with pytest.raises(UnavailableError):
                    list(direct)
                with pytest.raises(Exception, match=r"no answer|stop") as caught:
                    list(fronted)
                assert caught.value.code == "unavailable"
            wait_for(lambda count=count: server.log.count("Ready again") == count, 240)
            assert words in server.log[before:], server.log
            footprint.assert_gone()
            check_service(server, tiny)


def test_a_dead_or_hung_gateway_comes_back_and_harms_no_other_stream(tiny):
    with Server.serve(tiny, *SLOW) as server, server.client() as client:
        engine, stream = engine_of(client), client.stream([5], "q-v", **ENDLESS)
        pieces = [next(stream)]
        for number, words in [
            (signal.SIGKILL, "gateway exited"),
            (signal.SIGSTOP, "gateway is hung"),
        ]:
            check_service(server, tiny)
            time.sleep(1)  # for `serve` to see it up, or it would wait as for a slow start
            gateway = gateway_of(server)
            gateway.send_signal(number)
            wait_for(lambda words=words: words in server.log, 120)
            assert are_gone([gateway])
        check_service(server, tiny)
        assert engine_of(client) == engine
        assert sum(len(piece.token_ids) for piece in [*pieces, *stream]) == 128 * 300


def test_triton_itself_comes_back_and_a_pause_of_serve_restarts_nothing(tiny):
    with Server.serve(tiny) as server:
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(probe.HANG_SECONDS + 2)
        server.process.send_signal(signal.SIGCONT)
        faults = [(signal.SIGKILL, "Triton exited"), (signal.SIGSTOP, "Triton is hung")]
        for count, (number, words) in enumerate(faults, 1):
            with server.client() as client:
                engine_of(client).parent().send_signal(number)
            wait_for(lambda count=count: server.log.count("Ready again") == count, 240)
            assert (words in server.log, server.log.count("Restarting")) == (True, count), (
                server.log
            )
            check_service(server, tiny)


def test_serve_gives_up_on_a_model_that_no_longer_loads(tiny, tmp_path):
    own = tiny.copy(tmp_path)
    with Server.serve(own) as server, server.client() as client:
        processes, engine = server.descendants(), engine_of(client)
        own.adapters.rename(tmp_path / "moved")
        engine.kill()
        assert server.process.wait(300) == 1
        waits = [
            line.rpartition(" in ")[2] for line in server.log.splitlines() if "Restarting" in line
        ]
        assert waits == ["0 s", "1 s", "2 s", "4 s"]
        assert server.log.splitlines()[-1].startswith(
            "loraplex: giving up after 5 failures in a row: the adapter folder"
        )
        assert are_gone(processes)


def test_a_healthy_spell_starts_the_back_off_over(monkeypatch):
    patience, now = supervisor._Patience(), [1000.0]
    monkeypatch.setattr(supervisor.time, "monotonic", lambda: now[0])
    assert [patience.wait_after("x") for _ in range(3)] == [0, 1, 2]
    now[0] += 301
    assert patience.wait_after("a slow load that failed") == 4
    patience.note_start()
    now[0] += 301
    assert patience.wait_after("x") == 0


def test_sigterm_stops_admission_and_lets_open_requests_finish(tiny):
    with Server.serve(tiny, *SLOW, "--drain-seconds=300") as server, server.client() as client:
        footprint = Footprint(server)
        with server.openai() as ai, ThreadPoolExecutor(1) as pool:
            holder = client.stream([5], **ENDLESS)
            next(holder)
            asked = {
                "model": "full",
                "prompt": [5],
                "max_tokens": 5,
                "extra_body": {"ignore_eos": True},
            }
            fronted = pool.submit(ai.completions.create, **asked)
            wait_for(lambda: client.info()["adapter_loads"])
            direct = client.stream([5], "full", max_tokens=5, **GREEDY)
            first = next(direct)
            server.process.terminate()
            wait_for(lambda: "Finishing" in server.log)
            with pytest.raises(UnavailableError, match="stopping"):
                client.generate([5])
            assert server.process.poll() is None
            holder.close()
            assert fronted.result().usage.completion_tokens == 5
            assert len(first.token_ids + [t for piece in direct for t in piece.token_ids]) == 5
        assert server.process.wait(120) == 0
        footprint.assert_gone()


def test_at_the_drains_deadline_open_requests_get_a_clear_error(tiny):
    with Server.serve(tiny, *SLOW, "--drain-seconds=1") as server, server.client() as client:
        stream = client.stream([5], **ENDLESS)
        next(stream)
        server.process.terminate()
        with pytest.raises(UnavailableError):
            list(stream)
        assert server.process.wait(60) == 0


def test_sigkill_leaves_no_orphan_and_no_port(tiny):
    with Server.serve(tiny, *SLOW, "--tensor-parallel=2") as server, server.client() as client:
        client.tokenize([{"role": "user", "content": "starts the templates' process"}])
        footprint, processes = Footprint(server), server.descendants()
        stream = client.stream([5], **ENDLESS)
        next(stream)
        try:
            os.kill(server.process.pid, signal.SIGKILL)
            wait_for(lambda: are_gone(processes), 60)
            footprint.assert_gone()
        finally:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    for port in (server.http_port, server.grpc_port, server.metrics_port, server.openai_port):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


def test_a_missing_model_gives_one_line(tmp_path):
    server = Server([sys.executable, "-m", "loraplex", "serve", tmp_path / "none"])
    assert server.process.wait(120) == 1
    assert len(server.log.splitlines()) == 2
    assert server.log.splitlines()[-1].startswith("loraplex: ")


def test_a_full_disk_gives_one_line(tiny, tmp_path, capsys):
    (tmp_path / "loraplex" / "1").mkdir(parents=True)
    (tmp_path / "loraplex" / "1" / "model.py").symlink_to("/dev/full")
    assert main(["init", str(tiny.model), "-o", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "the disk is full" in line
    assert "Free some space" in line


def test_too_little_memory_is_told_from_other_faults():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert "Lower --memory" in shortage_remedy(caught.value)
    assert shortage_remedy(RuntimeError("anything else")) is None


def test_a_python_without_libpython_gives_one_line(monkeypatch):
    monkeypatch.setattr(triton_binary, "_libpython_name", lambda: "libpython0.0.so.1.0")
    with pytest.raises(LoraplexError, match=r"^Triton needs libpython0.0.* --enable-shared$"):
        triton_binary.triton_command([])
