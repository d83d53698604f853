"""Runs `loraplex serve` on free ports for the length of a `with` block."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class LocalServer(NamedTuple):
    url: str
    pid: int
    gateway: str
    metrics: str


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


@contextmanager
def local_server(
    model: str | Path, adapters: Path | None = None, *flags: str
) -> Iterator[LocalServer]:
    http, grpc, metrics, openai = free_ports(4)
    command = [sys.executable, "-m", "loraplex", "serve", str(model)]
    command += [f"--adapters={adapters}"] if adapters else []
    command += [f"--http-port={http}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"]
    command += [f"--openai-port={openai}", *flags]
    # Progress goes to standard error. Standard output has only the line that says it is ready.
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            if not process.stdout.readline():
                raise SystemExit("The server did not start.")
            yield LocalServer(
                f"grpc://127.0.0.1:{grpc}",
                process.pid,
                *(f"http://127.0.0.1:{port}" for port in (openai, metrics)),
            )
        finally:
            process.terminate()
