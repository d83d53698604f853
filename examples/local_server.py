"""Runs `loraplex serve` on free ports for the length of a `with` block."""

import atexit
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

# Below the ports that Linux gives to outgoing connections and to listeners on port 0.
_CANDIDATES = iter(range(20000, 32768))


class LocalServer(NamedTuple):
    url: str
    pid: int
    gateway: str
    metrics: str


def free_ports(count: int) -> list[int]:
    """They stay free until a server listens on them, which may be long after it starts."""
    return [_reserve_port() for _ in range(count)]


def _reserve_port() -> int:
    for port in _CANDIDATES:
        with suppress(OSError), ExitStack() as stack:
            # Holding the UDP port of that number keeps other such processes from choosing it.
            claim = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            atexit.register(stack.pop_all().close)
            return port
    raise RuntimeError("no port is free")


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
