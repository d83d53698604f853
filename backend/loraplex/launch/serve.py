"""`loraplex serve`: fetch the model, run Triton on it, and clean up whatever happens."""

import shlex
import signal
import socket
import tempfile
import time
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from types import FrameType

import httpx
from rich.console import Console
from rich.markup import escape

from loraplex.errors import InvalidArgumentError, LoraplexError
from loraplex.launch.repository import TritonModel, write_model
from loraplex.launch.triton_process import TritonProcess
from loraplex.models.download import locate_model
from loraplex_client.inputs import DEFAULT_MODEL, DEFAULT_URL

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Ports:
    host: str
    http: int
    grpc: int
    metrics: int

    def url(self, scheme: str, port: int) -> str:
        """Where this machine reaches that port."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{scheme}://{_bracketed(host)}:{port}"


def serve(model: TritonModel, ports: Ports, *, verbose: bool) -> None:
    """Returns when a signal asks it to."""
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    _check_ports(ports)
    if model.device == "auto" and version("torch").endswith("+cpu"):
        model = replace(model, device="cpu")  # Triton would choose a GPU that torch cannot use
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    try:
        console.print(f"Finding {escape(model.settings.model)}")
        locate_model(model.settings.model)
        with tempfile.TemporaryDirectory(prefix="loraplex-") as repository:
            write_model(Path(repository), model)
            _run(repository, model, ports, console, verbose)
    except KeyboardInterrupt:
        console.print("Stopped")


def _run(
    repository: str, model: TritonModel, ports: Ports, console: Console, verbose: bool
) -> None:
    status = console.status("starting Triton")
    stages: set[str] = set()

    def show(level: str, text: str) -> None:
        stage = text.partition(":")[0]
        if level == "INFO" and console.is_terminal:
            status.update(escape(text))
        if verbose or level not in ("DEBUG", "INFO"):
            console.print(text, markup=False)
        elif level == "INFO" and not console.is_terminal and stage not in stages:
            stages.add(stage)
            console.print(stage, markup=False)

    triton = TritonProcess(_arguments(repository, ports), show)
    try:
        url = f"{ports.url('http', ports.http)}/v2/models/{model.name}/ready"
        with status, httpx.Client(trust_env=False, timeout=2) as http:
            while not _answers(http, url):
                _pause(triton)
        triton.watch_stubs()
        print(_ready_line(model, ports), flush=True)
        while True:
            _pause(triton)
    finally:
        # A second Ctrl-C must not cut the clean-up short.
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        triton.stop()


def _arguments(repository: str, ports: Ports) -> list[str]:
    return [
        f"--model-repository={repository}",
        "--disable-auto-complete-config",  # which would start one more Python
        f"--http-address={ports.host}",
        f"--grpc-address={_bracketed(ports.host)}",
        f"--metrics-address={ports.host}",
        f"--http-port={ports.http}",
        f"--grpc-port={ports.grpc}",
        f"--metrics-port={ports.metrics}",
    ]


def _check_ports(ports: Ports) -> None:
    """Triton binds only after loading the model. By then another server may have answered."""
    wanted = {"--http-port": ports.http, "--grpc-port": ports.grpc, "--metrics-port": ports.metrics}
    if len(set(wanted.values())) < len(wanted):
        raise InvalidArgumentError(f"{', '.join(wanted)} must all differ")
    for flag, port in wanted.items():
        family = socket.AF_INET6 if ":" in ports.host else socket.AF_INET
        try:
            socket.create_server((ports.host, port), family=family).close()
        except (OSError, OverflowError) as error:
            raise InvalidArgumentError(
                f"cannot listen on {ports.host} port {port}: {error}. Choose another {flag}"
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


def _ready_line(model: TritonModel, ports: Ports) -> str:
    words = ["loraplex", "generate", "Once upon a time"]
    if (url := ports.url("grpc", ports.grpc)) != DEFAULT_URL:
        words += ["--url", url]
    if model.name != DEFAULT_MODEL:
        words += ["--name", model.name]
    return f"Ready. Try: {shlex.join(words)}"


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt
