"""A real Triton server, started the way a user starts it."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from examples.local_server import free_ports
from loraplex_client import AsyncClient, Client
from loraplex_client.gateway.metrics import read_samples

LORAPLEX = [sys.executable, "-m", "loraplex"]
# On a busy machine, the longest answers take minutes, as does the start that compiles the kernels.
HANG_SECONDS = 600
_HTTP = httpx.Client(trust_env=False, timeout=60)  # making one takes longer than a call


def wait_for(condition, seconds=30, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(pause)
    return result


class Server:
    """`command` gets the port flags, which `serve` and tritonserver spell alike."""

    def __init__(self, command, models=("loraplex",), **popen):
        self.http_port, self.grpc_port, self.metrics_port, self.openai_port = free_ports(4)
        self.has_gateway = "serve" in command
        names = ["http", "grpc", "metrics"] + ["openai"] * self.has_gateway
        flags = [f"--{name}-port={getattr(self, f'{name}_port')}" for name in names]
        self.models = models
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*map(str, command), *flags], stdout=self._log, stderr=subprocess.STDOUT, **popen
        )

    @classmethod
    def serve(cls, tiny, *flags, program=LORAPLEX, **popen):
        """With one thread by default, since a second costs a tiny model more than it saves."""
        command = [*program, "serve", tiny.model, "--adapters", tiny.adapters, "--device", "cpu"]
        return cls([*command, "--threads=1", *flags], **popen)

    @classmethod
    def stock(cls, repository, models=("loraplex",), flags=(), **popen):
        addresses = [f"--{name}-address=127.0.0.1" for name in ("http", "grpc", "metrics")]
        command = [*LORAPLEX, "tritonserver", "--model-repository", repository, *addresses]
        return cls([*command, *flags], models, **popen)

    @property
    def log(self):
        with open(self._log.name, errors="replace") as file:  # noqa: PTH123
            return file.read()

    def url(self, scheme="grpc"):
        return f"{scheme}://127.0.0.1:{self.grpc_port if scheme == 'grpc' else self.http_port}"

    @property
    def gateway(self):
        return f"http://127.0.0.1:{self.openai_port}"

    def client(self, scheme="grpc", model="loraplex"):
        return Client(self.url(scheme), model, timeout=HANG_SECONDS)

    def async_client(self, scheme="grpc", model="loraplex"):
        return AsyncClient(self.url(scheme), model, timeout=HANG_SECONDS)

    def openai(self, key="none"):
        import openai  # which takes a second

        http = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.gateway}/v1", api_key=key, max_retries=0, http_client=http
        )

    def raw_post(self, route, body):
        """A connection to the gateway that has sent its request, and reads nothing."""
        data = json.dumps(body)
        connection = socket.create_connection(("127.0.0.1", self.openai_port))
        head = f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall((head + data).encode())
        return connection

    def samples(self, url=None):
        url = url or f"http://127.0.0.1:{self.metrics_port}"
        return read_samples(_HTTP.get(f"{url}/metrics", headers={"connection": "close"}).text)

    def metric(self, name, **labels):
        """The sum of the series that have those labels. It lags the engine, so wait for it."""
        own = (sample for sample in self.samples() if sample.name == f"loraplex_{name}")
        return sum(sample.value for sample in own if labels.items() <= sample.labels.items())

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def __enter__(self):
        try:
            for model in self.models:
                with self.client("http", model) as client:
                    wait_for(
                        lambda: self.process.poll() is not None or client.is_ready(),
                        HANG_SECONDS,
                        pause=0.1,
                    )
                assert self.process.poll() is None, self.log
            wait_for(lambda: not self.has_gateway or "Ready" in self.log, 60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            children = self.descendants()
            self.process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(40)
            for process in [self.process, *children]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@contextlib.contextmanager
def reusable(start):
    """Yields a function that returns a running server, and calls `start` if a test has ended it."""
    with contextlib.ExitStack() as stack:
        started = []

        def running():
            if not started or started[-1].process.poll() is not None:
                started.append(stack.enter_context(start()))
            return started[-1]

        yield running


@contextlib.contextmanager
def gateway_for(server, *flags):
    """Another gateway in front of that server's Triton. Yields its URL."""
    (port,) = free_ports(1)
    command = [*LORAPLEX, "gateway", "--url", server.url(), f"--openai-port={port}"]
    command += [f"--metrics-url=http://127.0.0.1:{server.metrics_port}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert b"Ready" in process.stdout.readline()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def free_port_flags():
    """For a `serve` that must fail for another reason than a default port being taken."""
    names = ("http", "grpc", "metrics", "openai")
    return [f"--{name}-port={port}" for name, port in zip(names, free_ports(4), strict=True)]


class Footprint:
    """The processes and shared-memory files of a server's Triton."""

    def __init__(self, server):
        self.processes, self.files = [], set()
        for process in server.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):  # imports start short-lived ones
                if "gateway" not in "".join(process.cmdline()[-1:]):
                    self.processes.append(process)
                    paths = (mapping.path for mapping in process.memory_maps())
                    self.files |= {Path(x) for x in paths if x.startswith("/dev/shm/loraplex_")}
        assert self.files

    def assert_gone(self):
        assert not [path for path in self.files if path.exists()]
        assert are_gone(self.processes)


def are_gone(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(is_alive, processes))
