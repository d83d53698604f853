"""An engine in a process of its own, which is started again if it dies or hangs.

Triton can neither restart one of its Python processes nor end the streams that it had open. So
with several models, the engine stays out of that process. engine_child.py is the other end.
"""

import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from loraplex.engine import Request, Update
from loraplex.runtime.errors import LoraplexError, UnavailableError
from loraplex.runtime.status import InstanceStatus
from loraplex.serving import process_setup
from loraplex.serving.engine_thread import Report
from loraplex.serving.placement import Placement

log = logging.getLogger(__name__)

# The waits before each restart. Running this long without a failure starts them over.
_BACK_OFF_SECONDS, _HEALTHY_SECONDS = (0, 1, 2, 4, 30), 300
_WATCH_SECONDS = 0.2
_RESTARTING = "this model's engine has stopped, and is restarting. Try again"


class EngineProcess:
    """A `RunningEngine`. It returns once the model is loaded, and a first failure is final."""

    def __init__(self, placement: Placement, on_updates: Callable[[list[Update]], None]) -> None:
        self._placement, self._on_updates = placement, on_updates
        self._numbers, self._stopping = itertools.count(), threading.Event()
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._requests: dict[int, Request] = {}
        self._number_of: dict[Request, int] = {}
        self._questions: dict[int, Future[Any]] = {}
        self._link: Connection | None = None  # while there is an engine
        self._start()
        process_setup.begin_serving()
        threading.Thread(target=self._run, name="loraplex-engine-link", daemon=True).start()

    def submit(self, request: Request) -> None:
        with self._lock:
            link, number = self._require_link(), next(self._numbers)
            self._requests[number], self._number_of[request] = request, number
        self._send(link, "submit", number, request)

    def abort(self, request: Request) -> None:
        with self._lock:
            link, number = self._link, self._number_of.pop(request, None)
            if link is None or number is None:
                return
            del self._requests[number]
        self._send(link, "abort", number, None)

    def is_full(self) -> bool:
        return self._link is None or bool(self._status.load[0])

    def control(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return self._ask("control", fields)

    def report(self) -> Report:
        return self._ask("report", None)

    def close(self) -> None:
        self._stopping.set()
        self._end_process()

    def _ask(self, kind: str, argument: Any) -> Any:
        with self._lock:
            link, number, answer = self._require_link(), next(self._numbers), Future[Any]()
            self._questions[number] = answer
        self._send(link, kind, number, argument)
        return answer.result()

    def _require_link(self) -> Connection:
        if self._link is None:
            raise UnavailableError(_RESTARTING)
        return self._link

    def _send(self, link: Connection, *message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # `_run` fails whatever is open
            link.send(message)

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        # The child's own, which `serve` does not see.
        folder = Path(tempfile.mkdtemp(prefix="loraplex-engine-"))
        self._status = InstanceStatus.create_in(folder, self._placement.model, "")
        with theirs:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", "loraplex.serving.engine_child", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        link = Connection(ours.detach())
        try:
            link.send((self._placement, self._status.path))
            error = link.recv()
        except (EOFError, OSError):
            error = LoraplexError("the engine died as it loaded. If memory ran out, lower --memory")
        if error is not None:
            self._end_process()
            raise error
        self._link = link

    def _run(self) -> None:
        failures = 0
        if self._placement.settings.check_adapters == "strict":
            # A bad adapter that was added since the start must not keep the others down.
            settings = replace(self._placement.settings, check_adapters="warn")
            self._placement = replace(self._placement, settings=settings)
        while True:
            started = time.monotonic()
            failure = self._relay()
            self._fail_all()
            failures = 0 if time.monotonic() - started >= _HEALTHY_SECONDS else failures
            while self._link is None:
                seconds = _BACK_OFF_SECONDS[min(failures, len(_BACK_OFF_SECONDS) - 1)]
                if not self._stopping.is_set():
                    log.error("%s. Restarting this model in %d s", failure, seconds)
                if self._stopping.wait(seconds):
                    return
                try:
                    failures += 1
                    self._start()
                except Exception as error:
                    failure = str(error)
            log.warning("ready again")

    def _relay(self) -> str:
        """Passes on what the engine says, and returns why it has stopped."""
        assert self._link is not None
        is_over = threading.Event()

        def watch() -> None:  # apart, since a frozen process may stop in the middle of a message
            while not is_over.wait(_WATCH_SECONDS):
                if self._status.is_hung:
                    is_over.set()
                    self._end_process()

        watcher = threading.Thread(target=watch, name="loraplex-engine-watch", daemon=True)
        watcher.start()
        try:
            while (message := self._link.recv())[0] != "failure":
                self._take(*message)
            return str(message[1])
        except (EOFError, OSError):
            if is_over.is_set():
                return "an engine is hung. If its steps are only slow, raise --step-timeout"
            return "an engine process died. If the machine ran out of memory, lower --memory"
        finally:
            is_over.set()
            watcher.join()

    def _take(self, kind: str, news: Any) -> None:
        with self._lock:
            if kind == "answer":
                answer, value = self._questions.pop(news[0]), news[1]
                failed = isinstance(value, Exception)
                return answer.set_exception(value) if failed else answer.set_result(value)
            updates = [Update(self._requests[n], *rest) for n, *rest in news if n in self._requests]
            for update in (update for update in updates if update.final):
                del self._requests[self._number_of.pop(update.request)]
        return self._on_updates(updates)

    def _fail_all(self) -> None:
        error = UnavailableError(_RESTARTING)
        with self._lock:
            self._link, requests, questions = None, self._number_of, self._questions
            self._requests, self._number_of, self._questions = {}, {}, {}
        self._on_updates([Update(request, (), True, error) for request in requests])
        for question in questions.values():
            question.set_exception(error)
        self._end_process()

    def _end_process(self) -> None:
        """With its ranks, one of which may be what has hung."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*self._process.children(recursive=True), self._process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()
        self._status.remove()
