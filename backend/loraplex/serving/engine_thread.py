"""An engine that steps on a thread of its own."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from loraplex.engine import Request, Update
from loraplex.engine.stats import Ended, Stepped
from loraplex.runtime.errors import LoraplexError, StoppedError
from loraplex.runtime.status import InstanceStatus
from loraplex.serving import process_setup
from loraplex.serving.control import answer_control
from loraplex.serving.placement import Placement

if TYPE_CHECKING:
    from loraplex.engine import Engine

log = logging.getLogger(__name__)


class Report(NamedTuple):
    """What the metrics are made of."""

    info: dict[str, Any]
    running: list[tuple[str, ...]]  # each request's adapters
    waiting: list[tuple[str, ...]]
    events: list[Ended | Stepped]  # since the last report
    pool_usage: float


class RunningEngine(Protocol):
    """Any thread may call it."""

    def submit(self, request: Request) -> None: ...

    def abort(self, request: Request) -> None: ...

    def is_full(self) -> bool: ...

    def control(self, fields: Mapping[str, Any]) -> dict[str, Any]: ...

    def report(self) -> Report: ...

    def close(self) -> None: ...


class EngineThread:
    """Returns once the model is loaded. After `on_failure`, it never steps again."""

    def __init__(
        self,
        placement: Placement,
        status: InstanceStatus | None,
        on_updates: Callable[[list[Update]], None],
        on_failure: Callable[[LoraplexError], None],
    ) -> None:
        self._placement, self._status = placement, status
        self._on_updates, self._on_failure = on_updates, on_failure
        self._stopping = threading.Event()
        built: Future[Engine] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(built,), name="loraplex-engine", daemon=True
        )
        self._thread.start()
        self._engine = built.result()

    def submit(self, request: Request) -> None:
        self._engine.submit(request)

    def abort(self, request: Request) -> None:
        self._engine.abort(request)

    def is_full(self) -> bool:
        return self._engine.inspector.is_full()

    def control(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return answer_control(self._engine.inspector, self._placement.instance, fields)

    def report(self) -> Report:
        engine = self._engine.inspector
        events = engine.stats.take_events()
        return Report(engine.info(), *engine.requests(), events, engine.pool_usage())

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(5)

    def _run(self, built: "Future[Engine]") -> None:
        # Built on this thread, because the CUDA device and OpenMP's threads belong to a thread.
        try:
            log.info("importing torch")
            with process_setup.importing():
                from loraplex.engine import Engine
            engine = Engine(
                self._placement.settings, self._placement.device, self._placement.sharers
            )
        except BaseException as error:
            built.set_exception(error)
            return
        process_setup.begin_serving()
        step_timeout, status = engine.inspector.step_timeout(), self._status
        built.set_result(engine)
        try:
            while not self._stopping.is_set():
                if status:
                    status.set_full(engine.inspector.is_full())
                    status.heartbeat(step_timeout)
                if updates := engine.step():
                    self._on_updates(updates)
        except StoppedError as error:
            self._on_failure(error)
        except BaseException as error:
            log.exception("the engine's loop failed")
            self._on_failure(LoraplexError(f"the engine has stopped: {error!r}"))
        finally:
            engine.close()
