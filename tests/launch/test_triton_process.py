"""Following a Triton by its statuses and its index. A real one leaks a request only by chance, so
a stand-in says here what a real one says then."""

import contextlib
import json
import os
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from loraplex.launch import triton_process
from loraplex.launch.retirement import retire_replaced
from loraplex.launch.triton_binary import TritonCommand
from loraplex.runtime.status import InstanceStatus, Order, State
from loraplex.serving.contract import LOG_PREFIX
from tests.support.server import wait_for

HEAD = "0520 20:03:25.829575 3355 model_lifecycle.cc:839] "
NO_DRIVER = f'W{HEAD}"Unable to allocate pinned system memory: CUDA driver version is insufficient"'
ECHO = "import sys\nfor line in open(sys.argv[1]): print(line, end='', flush=True)"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the process, and a function that has it log a line and returns the line's level."""
    os.mkfifo(tmp_path / "log")
    command = TritonCommand([sys.executable, "-c", ECHO, str(tmp_path / "log")], {}, False)
    monkeypatch.setattr(triton_process, "triton_command", lambda arguments: command)
    monkeypatch.setattr(triton_process, "_INDEX_SECONDS", 0.01)
    levels = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:

        def start():
            process = triton_process.TritonProcess(
                [], tmp_path, lambda level, _: levels.put(level), several_models=False
            )
            stack.callback(process.stop)
            monkeypatch.setattr("tempfile.tempdir", str(process._scratch))  # where statuses go
            log = stack.enter_context((tmp_path / "log").open("w"))

            def say(line):
                print(line, file=log, flush=True)
                return levels.get(timeout=60)

            return process, say

        yield start


def ready(model, generation, pid):
    status = InstanceStatus.create(model, generation)
    status.set_ready()
    status.pid = pid
    return status


@pytest.mark.parametrize(
    ("answering", "order"), [(3, Order.RETIRE), (1, Order.SERVE), (None, Order.SERVE)]
)
def test_a_copy_is_retired_once_its_replacement_answers(start, answering, order):
    start()
    statuses = [ready("a", "old", 1), ready("b", "old", 2), ready("a", "new", 3)]
    retire_replaced(statuses, {"a": answering}.__getitem__)
    assert [status.order for status in statuses] == [order, Order.SERVE, Order.SERVE]


def test_an_instances_state_comes_from_its_status_and_not_from_the_log(start):
    process, say = start()
    say(f"{LOG_PREFIX}INFO a[{os.getpid()}] loaded")
    say(f"{LOG_PREFIX}CRITICAL a[{os.getpid()}] a caller's text")
    assert (process.loaded_models, process.failure()) == ([], None)
    status = ready("a", "g", os.getpid())
    assert (process.loaded_models, process.failure()) == (["a"], None)
    status.set_failed(State.FAILED, "rank 1 died\nof something")
    assert process.failure() == "rank 1 died\nof something"


def test_an_unload_that_is_never_logged_retires_the_model(start):
    states = [{"name": "a", "state": "UNLOADING"}, {"name": "b", "state": "READY"}, {"name": "c"}]

    class Index(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(200 if self.path == "/v2/repository/index" else 404)
            self.end_headers()
            self.wfile.write(json.dumps(states).encode())

    process, _ = start()
    kept, unloaded = InstanceStatus.create("b", "g"), InstanceStatus.create("a", "g")
    with HTTPServer(("127.0.0.1", 0), Index) as index:
        threading.Thread(target=index.serve_forever, args=(0.01,), daemon=True).start()
        process.watch(f"http://127.0.0.1:{index.server_port}", may_unload=True)
        wait_for(lambda: unloaded.order == Order.RETIRE)
        index.shutdown()
    assert kept.order == Order.SERVE


@pytest.mark.parametrize(("gpu", "level"), [(None, "DEBUG"), ("/dev/nvidia0", "WARNING")])
def test_tritons_complaints_of_cuda_show_only_beside_a_gpu(start, monkeypatch, gpu, level):
    monkeypatch.setattr(triton_process, "present_gpu", lambda: gpu)
    _, say = start()
    assert say(NO_DRIVER) == level
    assert say(f"E{HEAD}\"failed to load 'a' version 1\"") == "ERROR"
