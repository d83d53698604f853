"""Keeps Triton and the gateway running: starts them, restarts them, and drains them."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import FrameType

import httpx
from rich.console import Console
from rich.markup import escape

from loraplex.launch.gateway_process import GatewayPlan, GatewayProcess
from loraplex.launch.repository import TritonModel, write_model
from loraplex.launch.server_options import ServerOptions
from loraplex.launch.triton_process import TritonProcess
from loraplex.runtime.errors import LoraplexError
from loraplex.runtime.status import Order
from loraplex_client.gateway.options import bracketed

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# The waits before each restart. Running this long without a failure starts them over.
_BACK_OFF_SECONDS, _HEALTHY_SECONDS = (0, 1, 2, 4), 300
# A restart that logs nothing for this long has hung. A first start may be compiling or downloading.
_RELOAD_QUIET_SECONDS = 600
# For the last responses to leave Triton.
_FLUSH_SECONDS = 0.3


class _Terminated(KeyboardInterrupt):
    """SIGTERM, after which open requests may finish."""


def catch_signals() -> None:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)


class _BackOff:
    def __init__(self) -> None:
        self._failures, self._started = 0, math.inf

    def wait_after(self, failure: str) -> float:
        """Raises once there have been too many in a row."""
        was_healthy = time.monotonic() - self._started >= _HEALTHY_SECONDS
        self._failures, self._started = 1 if was_healthy else self._failures + 1, math.inf
        if self._failures > len(_BACK_OFF_SECONDS):
            raise LoraplexError(f"giving up after {self._failures} failures in a row: {failure}")
        return _BACK_OFF_SECONDS[self._failures - 1]

    def note_start(self) -> None:
        """Health counts from here, since a slow load is no proof of it."""
        self._started = time.monotonic()


class Supervisor:
    def __init__(
        self,
        home: Path,
        models: Sequence[TritonModel],
        server: ServerOptions,
        gateway: GatewayPlan,
        console: Console,
        *,
        verbose: bool,
    ) -> None:
        self._home, self._server, self._gateway_plan = home, server, gateway
        self._names = [model.name for model in models if model.load]
        self._models = models
        self._console, self._verbose = console, verbose
        self._status, self._stages = console.status("starting Triton"), set[str]()
        self._triton: TritonProcess | None = None
        self._gateway: GatewayProcess | None = None
        self._triton_back_off, self._gateway_back_off = _BackOff(), _BackOff()

    def run(self, on_ready: Callable[[], None]) -> None:
        """Ends only by raising. A failure before the first start is final."""
        try:
            self._start_gateway()
            with self._status:
                failure = self._start_triton()
                while not failure and self._gateway and not self._gateway.has_started:
                    time.sleep(0.05)
                    failure = self._gateway.failure()
            if failure:
                raise LoraplexError(failure)
            on_ready()
            while True:
                if failure := self._watch():
                    self._restart_triton(failure)
        except _Terminated:
            self._drain()
            raise
        finally:
            # A second Ctrl-C must not cut the clean-up short.
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            for child in (self._triton, self._gateway):
                if child:
                    child.stop()

    def _start_gateway(self) -> None:
        if self._server.openai_port:
            self._gateway = GatewayProcess(self._gateway_plan, self._server.url("openai"))
            self._gateway_back_off.note_start()

    def _start_triton(self, quiet_seconds: float = math.inf) -> str | None:
        """Returns once it is ready, or with why it never will be."""
        arguments = _arguments(self._home / "models", self._names, self._server)
        several = len(self._models) > 1
        self._triton = TritonProcess(arguments, self._home, self._show, several_models=several)
        self._heard = time.monotonic()
        with httpx.Client(trust_env=False, timeout=2) as http:
            for route in ("health", *(f"models/{name}" for name in self._names)):
                while not _answers(http, f"{self._server.url('http')}/v2/{route}/ready"):
                    if failure := self._watch():
                        return failure
                    if time.monotonic() - self._heard > quiet_seconds:
                        return "Triton hung while it loaded"
        self._triton.watch(self._server.url("http"), may_unload=self._server.model_control)
        self._triton_back_off.note_start()
        return None

    def _watch(self) -> str | None:
        """Waits a moment, and mends the gateway. Returns Triton's failure, if it has failed."""
        time.sleep(0.1)
        if self._gateway and (failure := self._gateway.failure()):
            self._gateway.stop()
            self._wait_to_restart(self._gateway_back_off, failure)
            self._start_gateway()
        return self._triton.failure() if self._triton else None

    def _restart_triton(self, failure: str | None) -> None:
        """All of it, since Triton can neither restart one instance nor end its open streams."""
        while failure and self._triton:
            if self._triton.has_started:
                self._names = self._triton.loaded_models
            self._triton.fail_open_requests()
            self._triton.stop()
            self._triton = None
            self._relax_adapter_checks()
            self._wait_to_restart(self._triton_back_off, failure)
            failure = self._start_triton(_RELOAD_QUIET_SECONDS)
        self._console.print("Ready again")

    def _relax_adapter_checks(self) -> None:
        """A bad adapter that was added since the start must not keep the others down."""
        for model in self._models:
            if model.name in self._names and model.settings.check_adapters == "strict":
                settings = replace(model.settings, check_adapters="warn")
                write_model(self._home / "models", replace(model, settings=settings))

    def _wait_to_restart(self, back_off: _BackOff, failure: str) -> None:
        seconds = back_off.wait_after(failure)
        self._console.print(f"{failure}. Restarting in {seconds} s", markup=False)
        time.sleep(seconds)

    def _drain(self) -> None:
        triton, gateway = self._triton, self._gateway
        if triton is None or not triton.has_started:
            return
        triton.order(Order.DRAIN)
        if gateway:
            gateway.drain()
        if was_busy := triton.num_open:
            self._console.print(f"Finishing {was_busy} open requests")
        deadline = time.monotonic() + self._server.drain_seconds
        while triton.num_open or (gateway and gateway.is_running):
            if time.monotonic() > deadline or triton.failure():
                triton.fail_open_requests()
                break
            time.sleep(0.05)
        time.sleep(_FLUSH_SECONDS)

    def _show(self, level: str, text: str) -> None:
        console, stage = self._console, text.partition(": layer")[0]
        self._heard = time.monotonic()
        if level == "INFO" and console.is_terminal:
            self._status.update(escape(text))
        if self._verbose or level not in ("DEBUG", "INFO"):
            is_headline = level == "WARNING" and not text.startswith(" ")
            console.print(f"warning: {text}" if is_headline else text, markup=False)
        elif level == "INFO" and not console.is_terminal and stage not in self._stages:
            self._stages.add(stage)
            console.print(stage, markup=False)


def _arguments(repository: Path, names: Sequence[str], server: ServerOptions) -> list[str]:
    # By default the whole server is not ready while any model loads, or after one has failed to.
    control = [
        "--model-control-mode=explicit",
        "--strict-readiness=false",
        *(f"--load-model={name}" for name in names),
    ]
    return [
        f"--model-repository={repository}",
        "--disable-auto-complete-config",  # which would start one more Python
        f"--http-address={server.address}",
        f"--grpc-address={bracketed(server.address)}",
        f"--metrics-address={server.address}",
        f"--http-port={server.http_port}",
        f"--grpc-port={server.grpc_port}",
        f"--metrics-port={server.metrics_port}",
        *(control if server.model_control else ()),
    ]


def _answers(http: httpx.Client, url: str) -> bool:
    try:
        return http.get(url).is_success
    except httpx.TransportError:
        return False


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise _Terminated if number == signal.SIGTERM else KeyboardInterrupt
