"""`serve` when its children die or hang, and when it is told to stop."""

import contextlib
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, chain

import httpx
import psutil
import pytest
import torch

from loraplex.launch import supervisor, triton_binary
from loraplex.launch.cli import main
from loraplex.runtime.errors import LoraplexError, shortage_remedy
from loraplex_client import UnavailableError
from tests.support import impatient
from tests.support.engines import GREEDY
from tests.support.server import Footprint, Server, are_gone, reusable, wait_for

# With one token in a step, it runs for far longer than any test.
SLOW, ENDLESS = (
    ["--max-batch-tokens=1", "--memory=8MiB"],
    {"n": 128, "max_tokens": 300, "ignore_eos": True},
)
IMPATIENT = [sys.executable, "-m", impatient.__name__]


def shared(tiny, *flags):
    flags = [*SLOW, "--step-timeout=4", "--drain-seconds=300", *flags]
    # In the tests' own group, a paused `serve` would get SIGHUP if their shell ended meanwhile.
    return reusable(lambda: Server.serve(tiny, *flags, program=IMPATIENT, process_group=0))


@pytest.fixture(scope="module")
def one_rank(tiny):
    with shared(tiny) as running:
        yield running


@pytest.fixture(scope="module")
def two_ranks(tiny):
    with shared(tiny, "--tensor-parallel=2") as running:
        yield running


def log_from_now(server):
    start = len(server.log)
    return lambda: server.log[start:]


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

    wait_for(answers, 120, pause=0.2)
    with server.client() as client:
        tiny.judge.check("full", [5], client.generate([5], "full", max_tokens=3, **GREEDY))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "number", "words"),
    [
        (0, signal.SIGKILL, "an engine process died"),
        (0, signal.SIGSTOP, "an engine is hung"),
        (1, signal.SIGKILL, "rank 1 died"),
        pytest.param(1, signal.SIGSTOP, "an engine is hung", marks=pytest.mark.sweep),
    ],
    ids=["dead engine", "hung engine", "dead rank", "hung rank"],
)
def test_a_dead_or_hung_engine_fails_its_streams_and_comes_back(
    tiny, one_rank, two_ranks, rank, number, words
):
    server = two_ranks() if rank else one_rank()
    log = log_from_now(server)
    with server.client() as client, server.openai() as ai:
        footprint, victim = Footprint(server), engine_of(client, rank)
        direct = client.stream([5], **ENDLESS)
        next(direct)
        fronted = ai.completions.create(model="q-v", prompt=[5], stream=True, extra_body=ENDLESS)
        victim.send_signal(number)
        with pytest.raises(UnavailableError):
            list(direct)
        with pytest.raises(Exception, match=r"no answer|stop") as caught:
            list(fronted)
        assert caught.value.code == "unavailable"
    wait_for(lambda: log().count("Ready again") == 1, 240)
    assert words in log(), server.log
    footprint.assert_gone()
    check_service(server, tiny)


@pytest.mark.slow
def test_a_dead_or_hung_gateway_comes_back_and_harms_no_other_stream(tiny, one_rank):
    server = one_rank()
    log = log_from_now(server)
    with server.client() as client, ThreadPoolExecutor(1) as pool:
        engine, steps = engine_of(client), client.info()["steps"]
        stream = client.stream([5], "q-v", **ENDLESS)
        first = next(stream)
        # It waits behind that stream, so it is open through both faults and yet short.
        waiter = pool.submit(client.generate, [5], "q-v", max_tokens=300, ignore_eos=True)
        with stream:
            for number, words in [
                (signal.SIGKILL, "gateway exited"),
                (signal.SIGSTOP, "gateway is hung"),
            ]:
                check_service(server, tiny)
                time.sleep(1)  # for `serve` to see it up, or it would wait as for a slow start
                gateway = gateway_of(server)
                gateway.send_signal(number)
                wait_for(lambda words=words: words in log(), 120)
                assert are_gone([gateway])
            check_service(server, tiny)
            assert engine_of(client) == engine
            # A step makes one token, so the last of these was made after both faults.
            wanted = min(client.info()["steps"] - steps + 1, 128 * 300)
            counts = accumulate(len(piece.token_ids) for piece in chain([first], stream))
            assert any(count >= wanted for count in counts)
        assert len(waiter.result().token_ids) == 300


@pytest.mark.slow
def test_triton_itself_comes_back_and_a_pause_of_serve_restarts_nothing(tiny, one_rank):
    server = one_rank()
    log = log_from_now(server)
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(impatient.HANG_SECONDS + 1)
    server.process.send_signal(signal.SIGCONT)
    faults = [(signal.SIGKILL, "Triton exited"), (signal.SIGSTOP, "Triton is hung")]
    for count, (number, words) in enumerate(faults, 1):
        with server.client() as client:
            engine_of(client).parent().send_signal(number)
        wait_for(lambda count=count: log().count("Ready again") == count, 240)
        assert (words in log(), log().count("Restarting")) == (True, count), server.log
        check_service(server, tiny)


@pytest.mark.slow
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
    patience, now = supervisor._BackOff(), [1000.0]
    monkeypatch.setattr(supervisor.time, "monotonic", lambda: now[0])
    assert [patience.wait_after("x") for _ in range(3)] == [0, 1, 2]
    now[0] += 301
    assert patience.wait_after("a slow load that failed") == 4
    patience.note_start()
    now[0] += 301
    assert patience.wait_after("x") == 0


@pytest.mark.slow
def test_sigterm_stops_admission_and_lets_open_requests_finish(one_rank):
    server = one_rank()
    with server.client() as client:
        footprint, loads = Footprint(server), client.info()["adapter_loads"]
        with server.openai() as ai, ThreadPoolExecutor(1) as pool:
            holder = client.stream([5], **ENDLESS)
            next(holder)
            asked = {
                "model": "team/mlp",  # which no other test loads
                "prompt": [5],
                "max_tokens": 5,
                "extra_body": {"ignore_eos": True},
            }
            fronted = pool.submit(ai.completions.create, **asked)
            wait_for(lambda: client.info()["adapter_loads"] > loads)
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


@pytest.mark.slow
def test_at_the_drains_deadline_open_requests_get_a_clear_error(tiny):
    with Server.serve(tiny, *SLOW, "--drain-seconds=1") as server, server.client() as client:
        stream = client.stream([5], **ENDLESS)
        next(stream)
        server.process.terminate()
        with pytest.raises(UnavailableError):
            list(stream)
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_sigkill_leaves_no_orphan_and_no_port(two_ranks):
    server = two_ranks()
    with server.client() as client:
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


@pytest.mark.slow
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
