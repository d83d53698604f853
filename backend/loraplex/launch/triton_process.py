"""A running Triton: its log, its health, and ending it without leftovers."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path

import httpx
import psutil

from loraplex.launch.children import dying_with_parent, start_janitor
from loraplex.launch.probe import HANG_SECONDS, Probe
from loraplex.launch.retirement import retire_unused
from loraplex.launch.triton_binary import triton_command
from loraplex.runtime.gpus import present_gpu
from loraplex.runtime.status import (
    ENGINES_APART,
    SUPERVISED,
    InstanceStatus,
    Order,
    State,
    StatusDirectory,
)
from loraplex.serving.contract import LOADED, LOG_PREFIX, UNLOADING

_SHM = Path("/dev/shm")
_GRACE_SECONDS = 3
# Time for a failed engine's errors to go out.
_ERRORS_SECONDS = 0.5
_INDEX_SECONDS = 0.5
_ENGINE_LINE = re.compile(re.escape(LOG_PREFIX) + r"(\w+) (.*?)\[\d+\] (.*)")
_TRITON_LINE = re.compile(r"([IWE])\d{4} [\d:.]+ \d+ [\w.]+:\d+\] (.*)")
# The last is logged for each gRPC error status.
_HARMLESS = re.compile(r"DCGM|GPU metrics|HandleCancellation called")
# Triton says these on every machine without a GPU. On one with a GPU they say what is wrong.
_NO_GPU = re.compile(
    r"pinned (system )?memory|CUDA (driver|memory pool)|CudaDriverHelper|no CUDA-capable",
    re.IGNORECASE,
)


class TritonProcess:
    """`on_log(level, text)` gets the engines' lines and Triton's complaints, from another thread.

    Everything else, such as Triton's tables, comes at the level DEBUG. With `several_models`, an
    engine's line starts with its model's name, and each model restarts its own engines. Temporary
    files go into `scratch`, since a kill leaves them.
    """

    def __init__(
        self,
        arguments: list[str],
        scratch: Path,
        on_log: Callable[[str, str], None],
        *,
        several_models: bool,
    ) -> None:
        self.has_started = False  # from then on, a model that cannot load is its caller's affair
        self._on_log, self._labelled = on_log, several_models
        self._shm_prefix = f"loraplex_{uuid.uuid4().hex}_"
        self._stubs: dict[Path, psutil.Process] = {}  # by the path of the instance's status
        self._tail: deque[str] = deque(maxlen=20)
        command = triton_command(
            [
                *arguments,
                f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}",
                f"--exit-timeout-secs={_GRACE_SECONDS}",
            ]
        )
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._directory = StatusDirectory(self._scratch)
        self._probe: Probe | None = None
        apart = {ENGINES_APART: "1"} if several_models else {}
        # In its own session, a terminal's Ctrl-C reaches only us, and one signal ends all of it.
        self._process = subprocess.Popen(
            command.argv,
            env=command.env | {"TMPDIR": str(self._scratch), SUPERVISED: "1"} | apart,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=dying_with_parent(),
        )
        self._janitor = start_janitor(self._process.pid, _SHM / self._shm_prefix, scratch)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    @property
    def loaded_models(self) -> list[str]:
        loaded = (status for status in self._directory.statuses() if status.has_loaded)
        return sorted({status.model for status in loaded if status.order != Order.RETIRE})

    @property
    def num_open(self) -> int:
        return sum(status.num_open for status in self._directory.statuses())

    def watch(self, url: str, *, may_unload: bool) -> None:
        """Call it once the server is ready."""
        self.has_started = True
        self._probe = Probe(self._process, f"{url}/v2/health/live", HANG_SECONDS)
        if may_unload:
            threading.Thread(target=self._retire_unused, args=(url,), daemon=True).start()

    def order(self, order: Order) -> None:
        for status in self._directory.statuses():
            status.order = order

    def fail_open_requests(self) -> None:
        """With a clear error, where an instance still can. `stop` cuts off the others."""
        self.order(Order.ABORT)
        time.sleep(_ERRORS_SECONDS)

    def failure(self) -> str | None:
        """Why the server is no longer able to serve, if it is not."""
        has_exited = self._process.poll() is not None  # first: an instance says why before that
        statuses = self._directory.statuses()
        for status in statuses:
            if (reason := status.failure) is None:
                continue
            if status.state == State.FAILED or not self.has_started:
                time.sleep(_ERRORS_SECONDS * self.has_started)
                return self._label(status.model) + reason
            self._on_log("ERROR", self._label(status.model) + reason)
            status.remove()
        if has_exited:
            self._reader.join(2)
            return f"Triton exited with status {self._process.returncode}:\n" + "\n".join(
                self._tail
            )
        for status in statuses:
            # Triton neither restarts a dead stub nor stops reporting ready.
            if self._has_died(status):
                remedy = "If the machine ran out of memory, lower --memory"
                return f"{self._label(status.model)}an engine process died. {remedy}"
            if status.is_hung:
                remedy = "If its steps are only slow, raise --step-timeout"
                return f"{self._label(status.model)}an engine is hung. {remedy}"
        return "Triton is hung" if self._probe and self._probe.is_hung else None

    def stop(self) -> None:
        """At once. Nothing needs saving, and Triton's own shutdown takes seconds."""
        members = [p for p in psutil.process_iter() if _group_of(p.pid) == self._process.pid]
        # The stubs ignore SIGTERM.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._janitor.kill()
        self._janitor.communicate()
        self._process.wait()
        self._reader.join(2)
        psutil.wait_procs([member for member in members if _is_alive(member)], timeout=3)
        for path in _SHM.glob(f"{self._shm_prefix}*"):
            path.unlink(missing_ok=True)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _label(self, model: str) -> str:
        return f"model {model}: " if self._labelled else ""

    def _has_died(self, status: InstanceStatus) -> bool:
        """An instance that is unloaded stops counting as loaded before its process ends."""
        if not status.has_loaded:
            return False
        with contextlib.suppress(psutil.NoSuchProcess):
            # The object is kept, because it knows its process from a later one with the same id.
            if status.path not in self._stubs:
                self._stubs[status.path] = psutil.Process(status.pid)
            if _is_alive(self._stubs[status.path]):
                return False
        return status.has_loaded

    def _retire_unused(self, url: str) -> None:
        statuses = StatusDirectory(self._scratch)
        with httpx.Client(trust_env=False) as http:
            while self._process.returncode is None:
                retire_unused(statuses, http, url)
                time.sleep(_INDEX_SECONDS)

    def _read_log(self) -> None:
        """Decides only what is shown. The instances' state comes from their status files."""
        assert self._process.stdout is not None
        level, has_gpu = "DEBUG", present_gpu() is not None
        for raw in self._process.stdout:
            line = raw.decode(errors="replace").rstrip()
            # A traceback's lines belong to the error before them.
            traced = level == "ERROR" and line.startswith(("Traceback", "  "))
            level, text = "ERROR" if traced else "DEBUG", line
            if match := _ENGINE_LINE.match(line):
                level, text = match[1], self._label(match[2]) + match[3]
                if match[3] in (LOADED, UNLOADING):
                    level = "NOTICE" if self.has_started else "DEBUG"
                elif level == "CRITICAL":  # `failure` reports it
                    level = "DEBUG"
            elif match := _TRITON_LINE.match(line):
                is_noise = _HARMLESS.search(line) or (not has_gpu and _NO_GPU.search(line))
                levels = {"I": "DEBUG", "W": "WARNING", "E": "ERROR"}
                level = "DEBUG" if is_noise else levels[match[1]]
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
