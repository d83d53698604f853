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
from collections.abc import Callable, Iterable
from pathlib import Path

import httpx
import psutil

from loraplex.launch.children import dying_with_parent, start_janitor
from loraplex.launch.probe import HANG_SECONDS, Probe
from loraplex.launch.triton_binary import triton_command
from loraplex.runtime.gpus import present_gpu
from loraplex.runtime.status import InstanceStatus, Order, StatusDirectory
from loraplex.serving.contract import LOADED, LOG_PREFIX, UNLOADING

_SHM = Path("/dev/shm")
_GRACE_SECONDS = 3
# Time for the log to show that a process was unloaded, and for a failed engine's errors to go out.
_VERDICT_SECONDS = 0.5
_INDEX_SECONDS = 0.5
_ENGINE_LINE = re.compile(re.escape(LOG_PREFIX) + r"(\w+) (.*?)\[(\d+)\] (.*)")
_TRITON_LINE = re.compile(r"([IWE])\d{4} [\d:.]+ \d+ [\w.]+:\d+\] (.*)")
# From core's model_lifecycle.cc. TRITON_SERVER_ESCAPE_LOG_MESSAGES=0 drops the outer quotes.
_LOADED_LINE = re.compile(r"\"?successfully loaded '(.+)'\"?")
# The last is logged for each gRPC error status.
_HARMLESS = re.compile(r"DCGM|GPU metrics|HandleCancellation called")
# Triton says these on every machine without a GPU. On one with a GPU they say what is wrong.
_NO_GPU = re.compile(
    r"pinned (system )?memory|CUDA (driver|memory pool)|CudaDriverHelper|no CUDA-capable",
    re.IGNORECASE,
)


class TritonProcess:
    """`on_log(level, text)` gets the engines' lines and Triton's complaints, from another thread.

    Everything else, such as Triton's tables, comes at the level DEBUG. If `labelled`, an engine's
    line starts with its model's name. Temporary files go into `scratch`, since a kill leaves them.
    """

    def __init__(
        self,
        arguments: list[str],
        scratch: Path,
        on_log: Callable[[str, str], None],
        *,
        labelled: bool,
    ) -> None:
        self.has_started = False  # from then on, a model that cannot load is its caller's affair
        self._on_log, self._labelled = on_log, labelled
        self._shm_prefix = f"loraplex_{uuid.uuid4().hex}_"
        self._stubs: dict[int, tuple[str, psutil.Process]] = {}  # the loaded ones, with models
        self._fatal: str | None = None
        self._tail: deque[str] = deque(maxlen=20)
        command = triton_command(
            [
                *arguments,
                f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}",
                f"--exit-timeout-secs={_GRACE_SECONDS}",
            ]
        )
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._board = StatusDirectory(self._scratch)
        self._probe: Probe | None = None
        # In its own session, a terminal's Ctrl-C reaches only us, and one signal ends all of it.
        self._process = subprocess.Popen(
            command.argv,
            env=command.env | {"TMPDIR": str(self._scratch)},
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
        retired = {card.pid for card in self._board.cards() if card.order == Order.RETIRE}
        return sorted(
            {model for pid, (model, _) in self._stubs.copy().items() if pid not in retired}
        )

    @property
    def num_open(self) -> int:
        return sum(card.num_open for card in self._board.cards())

    def watch(self, url: str, *, may_unload: bool) -> None:
        """Call it once the server is ready."""
        self.has_started = True
        self._probe = Probe(self._process, f"{url}/v2/health/live", HANG_SECONDS)
        if may_unload:
            threading.Thread(target=self._follow_unloads, args=(url,), daemon=True).start()

    def order(self, order: Order) -> None:
        for card in self._board.cards():
            card.order = order

    def fail_open_requests(self) -> None:
        """With a clear error, where an instance still can. `stop` cuts off the others."""
        self.order(Order.ABORT)
        time.sleep(_VERDICT_SECONDS)

    def failure(self) -> str | None:
        """Why the server is no longer able to serve, if it is not."""
        if self._fatal is None and self._process.poll() is not None:
            self._reader.join(2)
            tail = "\n".join(self._tail)
            return self._fatal or f"Triton exited with status {self._process.returncode}:\n{tail}"
        # Triton neither restarts a dead stub nor stops reporting ready.
        dead = [pid for pid, (_, stub) in self._stubs.copy().items() if not _is_alive(stub)]
        if dead or (self._fatal and self.has_started):
            time.sleep(_VERDICT_SECONDS)
        for model, _ in filter(None, map(self._stubs.get, dead)):
            remedy = "If the machine ran out of memory, lower --memory"
            return f"{self._label(model)}an engine process died. {remedy}"
        if self._fatal:
            return self._fatal
        for card in self._board.cards():
            if card.is_overdue and card.pid in self._stubs:
                remedy = "If its steps are only slow, raise --step-timeout"
                return f"{self._label(card.model)}an engine is hung. {remedy}"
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

    def _follow_unloads(self, url: str) -> None:
        """Triton logs an unload only once it is over, which after a leaked request is never."""
        board = StatusDirectory(self._scratch)
        with httpx.Client(trust_env=False) as http:
            while self._process.returncode is None:
                cards = board.cards()  # first, so that a load after the answer keeps its instances
                with contextlib.suppress(httpx.HTTPError):
                    index = http.post(f"{url}/v2/repository/index").raise_for_status().json()
                    going = {entry["name"] for entry in index if entry.get("state") == "UNLOADING"}
                    _retire(card for card in cards if card.model in going)
                time.sleep(_INDEX_SECONDS)

    def _retire_replaced(self, model: str) -> None:
        cards = [card for card in StatusDirectory(self._scratch).cards() if card.model == model]
        _retire(card for card in cards if card.generation != cards[-1].generation)

    def _read_log(self) -> None:
        assert self._process.stdout is not None
        level, has_gpu = "DEBUG", present_gpu() is not None
        for raw in self._process.stdout:
            line = raw.decode(errors="replace").rstrip()
            # A traceback's lines belong to the error before them.
            traced = level == "ERROR" and line.startswith(("Traceback", "  "))
            level, text = "ERROR" if traced else "DEBUG", line
            if match := _ENGINE_LINE.match(line):
                level, text = self._note(match[1], match[2], int(match[3]), match[4])
            elif match := _TRITON_LINE.match(line):
                is_noise = _HARMLESS.search(line) or (not has_gpu and _NO_GPU.search(line))
                levels = {"I": "DEBUG", "W": "WARNING", "E": "ERROR"}
                level = "DEBUG" if is_noise else levels[match[1]]
                if loaded := _LOADED_LINE.fullmatch(match[2]):
                    self._retire_replaced(loaded[1])
            if level == "CRITICAL":
                self._fatal = self._fatal or text
                continue
            if line and not line.startswith(("+-", "| ")):
                self._tail.append(line)
            self._on_log(level, text)

    def _note(self, level: str, model: str, pid: int, message: str) -> tuple[str, str]:
        """Follows which engines are loaded. Returns the line's level and text."""
        if message == LOADED:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._stubs[pid] = (model, psutil.Process(pid))
        elif message == UNLOADING:
            self._stubs.pop(pid, None)
        if level == "CRITICAL" and self.has_started and pid not in self._stubs:
            level = "ERROR"
        elif message in (LOADED, UNLOADING):
            level = "NOTICE" if self.has_started else "DEBUG"
        return level, self._label(model) + message


def _retire(cards: Iterable[InstanceStatus]) -> None:
    """Triton does end the instances that it has let go of, unless it has leaked a request."""
    for card in cards:
        if not card.order:
            card.order = Order.RETIRE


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
