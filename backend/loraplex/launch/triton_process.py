"""A running Triton: its log, its health, and ending it without leftovers."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import threading
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path

import psutil

from loraplex.launch.triton_binary import triton_command
from loraplex.serving.contract import LOG_PREFIX

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 3
_TRITON_LINE = re.compile(r"([IWE])\d{4} [\d:.]+ \d+ [\w.]+:\d+\] (.*)")
# Triton says these on every machine without a GPU, and the last for each gRPC error status.
_HARMLESS = re.compile(
    r"pinned (system )?memory|CUDA (driver|memory pool)|CudaDriverHelper|DCGM|GPU metrics"
    r"|no CUDA-capable|HandleCancellation called",
    re.IGNORECASE,
)


class TritonProcess:
    """`on_log(level, text)` gets the engine's lines and Triton's complaints, from another thread.

    Everything else, such as Triton's tables, comes at the level DEBUG.
    """

    def __init__(self, arguments: list[str], on_log: Callable[[str, str], None]) -> None:
        self._on_log = on_log
        self._shm_prefix = f"loraplex_{uuid.uuid4().hex}_"
        self._stubs: list[psutil.Process] = []
        self._fatal: str | None = None
        self._tail: deque[str] = deque(maxlen=20)
        command = triton_command(
            [
                *arguments,
                f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}",
                f"--exit-timeout-secs={_GRACE_SECONDS}",
            ]
        )
        prctl = ctypes.CDLL(None).prctl
        # In its own session, a terminal's Ctrl-C reaches only us, and one signal ends all of it.
        self._process = subprocess.Popen(
            command.argv,
            env=command.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def watch_stubs(self) -> None:
        """Call once ready. Triton neither restarts a dead stub nor stops reporting ready."""
        self._stubs = [
            child
            for child in psutil.Process(self._process.pid).children(recursive=True)
            if child.name().startswith("triton_python")
        ]

    def failure(self) -> str | None:
        """Why the server is no longer able to serve, if it is not."""
        if self._fatal is None and self._process.poll() is not None:
            self._reader.join(2)
            tail = "\n".join(self._tail)
            return self._fatal or f"Triton exited with status {self._process.returncode}:\n{tail}"
        if not all(map(_is_alive, self._stubs)):
            return "an engine process died. If the machine ran out of memory, lower --memory"
        return self._fatal

    def stop(self) -> None:
        """At once. Nothing needs saving, and Triton's own shutdown takes seconds."""
        members = [p for p in psutil.process_iter() if _group_of(p.pid) == self._process.pid]
        # The stubs ignore SIGTERM.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._reader.join(2)
        psutil.wait_procs([member for member in members if _is_alive(member)], timeout=3)
        for path in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
            path.unlink(missing_ok=True)

    def _read_log(self) -> None:
        assert self._process.stdout is not None
        level = "DEBUG"
        for raw in self._process.stdout:
            line = raw.decode(errors="replace").rstrip()
            # A traceback's lines belong to the error before them.
            traced = level == "ERROR" and line.startswith(("Traceback", "  "))
            level, text = "ERROR" if traced else "DEBUG", line
            if line.startswith(LOG_PREFIX):
                level, _, text = line.removeprefix(LOG_PREFIX).partition(" ")
            elif (match := _TRITON_LINE.match(line)) and not _HARMLESS.search(line):
                level = {"I": "DEBUG", "W": "WARNING", "E": "ERROR"}[match[1]]
            if level == "CRITICAL":
                self._fatal = self._fatal or text
                continue
            if line and not line.startswith(("+-", "| ")):
                self._tail.append(line)
            self._on_log(level, text)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None
