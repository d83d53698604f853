"""The process that engine_process.py starts. It ends when its link closes."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from loraplex.engine import Request, Update
from loraplex.runtime.errors import LoraplexError, as_loraplex_error, shortage_remedy
from loraplex.runtime.status import InstanceStatus
from loraplex.runtime.threads import worker_pool
from loraplex.serving import process_setup
from loraplex.serving.engine_thread import EngineThread

log = logging.getLogger("loraplex")

# More than the instance's lanes can ask at once, since they do the rationing.
_ANSWERERS = 256


class _Child:
    def __init__(self, link: Connection) -> None:
        self._link, self._sending = link, threading.Lock()
        self._requests: dict[int, Request] = {}
        self._number_of: dict[Request, int] = {}

    def run(self) -> None:
        placement, status_path = self._link.recv()
        process_setup.set_up(placement.model)
        try:
            status, on_failure = InstanceStatus(status_path), partial(self._send, "failure")
            self._engine = EngineThread(placement, status, self._post, on_failure)
        except Exception as error:
            if not (remedy := shortage_remedy(error)) and not isinstance(error, LoraplexError):
                log.exception("the model could not be loaded")
            return self._link.send(LoraplexError(remedy) if remedy else as_loraplex_error(error))
        self._link.send(None)
        answerers = worker_pool("answer", _ANSWERERS)
        while True:
            self._take(answerers, *self._link.recv())

    def _take(self, answerers: ThreadPoolExecutor, kind: str, number: int, argument: Any) -> None:
        if kind == "submit":
            self._requests[number], self._number_of[argument] = argument, number
            try:
                self._engine.submit(argument)
            except Exception as error:
                self._post([Update(argument, (), True, as_loraplex_error(error))])
        elif kind == "abort":
            if request := self._requests.pop(number, None):
                self._number_of.pop(request, None)
                self._engine.abort(request)
        elif kind == "report":
            answerers.submit(self._answer, number, self._engine.report)
        else:
            answerers.submit(self._answer, number, partial(self._engine.control, argument))

    def _answer(self, number: int, work: Callable[[], Any]) -> None:
        try:
            value = work()
        except Exception as error:
            value = as_loraplex_error(error)
        self._send("answer", (number, value))

    def _post(self, updates: list[Update]) -> None:
        news = [(self._number_of.get(request), *rest) for request, *rest in updates]
        for update in (update for update in updates if update.final):
            self._requests.pop(self._number_of.pop(update.request, -1), None)
        self._send("updates", news)

    def _send(self, kind: str, news: Any) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._link.send((kind, news))


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)  # or a rank would keep the link open after a kill
    with contextlib.suppress(EOFError, OSError):
        _Child(Connection(descriptor)).run()
    os._exit(0)
