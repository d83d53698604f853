"""`loraplex serve`: fetch the models, run Triton on them, and clean up whatever happens."""

import shlex
import signal
import socket
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from importlib.metadata import version
from pathlib import Path
from types import FrameType
from typing import Any

import httpx
from rich.console import Console
from rich.markup import escape

from loraplex.errors import InvalidArgumentError, LoraplexError, shown
from loraplex.launch.repository import TritonModel, write_model
from loraplex.launch.triton_process import TritonProcess
from loraplex.models.download import locate_model
from loraplex_client.inputs import DEFAULT_MODEL, DEFAULT_URL

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class ServerOptions:
    """Each is a flag of `serve`, and a key of a config file's [server] table."""

    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    metrics_port: int = 8002
    model_control: bool = False

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "ServerOptions":
        kinds = {option.name: type(option.default) for option in fields(cls)}
        for name, value in options.items():
            if name not in kinds:
                raise InvalidArgumentError(
                    f"[server] has no key {shown(name)}. Its keys are {', '.join(kinds)}"
                )
            if type(value) is not kinds[name]:
                wanted = {str: "a string", int: "a number", bool: "true or false"}[kinds[name]]
                raise InvalidArgumentError(f"{name} must be {wanted}, not {shown(value)}")
        return cls(**options)

    def url(self, scheme: str, port: int) -> str:
        """Where this machine reaches that port."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{scheme}://{_bracketed(host)}:{port}"


def serve(models: Sequence[TritonModel], server: ServerOptions, *, verbose: bool) -> None:
    """Returns when a signal asks it to."""
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    _check_ports(server)
    for model in models:
        if not model.load and not server.model_control:
            raise InvalidArgumentError(
                f"model {model.name} has load = false, so it needs --model-control to be loaded"
            )
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    try:
        with tempfile.TemporaryDirectory(prefix="loraplex-") as home:
            for model in models:
                console.print(f"Finding {escape(model.settings.model)}")
                locate_model(model.settings.model)
                if model.device == "auto" and version("torch").endswith("+cpu"):
                    # Triton would choose a GPU that torch cannot use.
                    model = replace(model, device="cpu")
                write_model(Path(home, "models"), model)
            _run(Path(home), models, server, console, verbose)
    except KeyboardInterrupt:
        console.print("Stopped")


def _run(
    home: Path,
    models: Sequence[TritonModel],
    server: ServerOptions,
    console: Console,
    verbose: bool,
) -> None:
    status = console.status("starting Triton")
    stages: set[str] = set()

    def show(level: str, text: str) -> None:
        stage = text.partition(": layer")[0]
        if level == "INFO" and console.is_terminal:
            status.update(escape(text))
        if verbose or level not in ("DEBUG", "INFO"):
            console.print(text, markup=False)
        elif level == "INFO" and not console.is_terminal and stage not in stages:
            stages.add(stage)
            console.print(stage, markup=False)

    names = [model.name for model in models if model.load]
    arguments = _arguments(home / "models", names, server)
    triton = TritonProcess(arguments, home, show, labelled=len(models) > 1)
    try:
        with status, httpx.Client(trust_env=False, timeout=2) as http:
            for route in ("health", *(f"models/{name}" for name in names)):
                while not _answers(
                    http, f"{server.url('http', server.http_port)}/v2/{route}/ready"
                ):
                    _pause(triton)
        triton.has_started = True
        print(_ready_line(names, server), flush=True)
        while True:
            _pause(triton)
    finally:
        # A second Ctrl-C must not cut the clean-up short.
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        triton.stop()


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
        f"--http-address={server.host}",
        f"--grpc-address={_bracketed(server.host)}",
        f"--metrics-address={server.host}",
        f"--http-port={server.http_port}",
        f"--grpc-port={server.grpc_port}",
        f"--metrics-port={server.metrics_port}",
        *(control if server.model_control else ()),
    ]


def _check_ports(server: ServerOptions) -> None:
    """Triton binds only after loading the model. By then another server may have answered."""
    wanted = {
        f"--{name}-port": getattr(server, f"{name}_port") for name in ("http", "grpc", "metrics")
    }
    if len(set(wanted.values())) < len(wanted):
        raise InvalidArgumentError(f"{', '.join(wanted)} must all differ")
    for flag, port in wanted.items():
        family = socket.AF_INET6 if ":" in server.host else socket.AF_INET
        try:
            socket.create_server((server.host, port), family=family).close()
        except (OSError, OverflowError) as error:
            raise InvalidArgumentError(
                f"cannot listen on {server.host} port {port}: {error}. Choose another {flag}"
            ) from None


def _answers(http: httpx.Client, url: str) -> bool:
    try:
        return http.get(url).is_success
    except httpx.TransportError:
        return False


def _pause(triton: TritonProcess) -> None:
    time.sleep(0.1)
    if failure := triton.failure():
        raise LoraplexError(failure)


def _ready_line(names: Sequence[str], server: ServerOptions) -> str:
    words = ["loraplex", *(["generate", "Once upon a time"] if names else ["models"])]
    if (url := server.url("grpc", server.grpc_port)) != DEFAULT_URL:
        words += ["--url", url]
    if names and names[0] != DEFAULT_MODEL:
        words += ["--name", names[0]]
    return f"Ready. Try: {shlex.join(words)}"


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt
