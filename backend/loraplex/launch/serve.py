"""`loraplex serve`: fetch the models, write their repository, and hand over to the supervisor."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path

from rich.console import Console
from rich.markup import escape

from loraplex.launch import ignored, ready
from loraplex.launch.gateway_process import GatewayPlan
from loraplex.launch.repository import TritonModel, write_model
from loraplex.launch.server_options import ServerOptions
from loraplex.launch.supervisor import Supervisor, catch_signals
from loraplex.launch.triton_binary import triton_command
from loraplex.loading.download import locate_model
from loraplex.models.native import is_native
from loraplex.registry.opening import open_registry
from loraplex.runtime.cache_folder import cache_root, start_compiling
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError, shortage_remedy
from loraplex.runtime.parsing import read_object
from loraplex.runtime.paths import is_url
from loraplex.runtime.settings import Settings
from loraplex.runtime.values import SIZE
from loraplex_client.gateway.access import Keys
from loraplex_client.gateway.command import listen
from loraplex_client.gateway.journal import Journal
from loraplex_client.gateway.options import GatewayOptions


def serve(models: Sequence[TritonModel], server: ServerOptions, *, verbose: bool) -> None:
    """Returns when a signal asks it to."""
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    models = [_as_served(model, server) for model in models]
    _check_gateway(server)
    for model in models:
        if not model.load and not server.model_control:
            raise InvalidArgumentError(
                f"model {model.name} has load = false, so it needs --model-control to be loaded"
            )
    triton_command([])  # so that a missing Triton is named before any download
    _check_ports(server)
    for warning in (*server.warnings(), *ignored.by_serve(models, server)):
        ignored.warn(warning)
    catch_signals()
    try:
        with tempfile.TemporaryDirectory(prefix="loraplex-") as home, _compiling(models):
            state = Path(server.state or Path(home, "state")).absolute()
            models = [_with_store(model, server, state) for model in models]
            gateway = _gateway_plan(models, server, state)
            for model in models:
                console.print(f"Finding {escape(model.settings.model)}")
                _fetch(model.settings)
                write_model(Path(home, "models"), model)
            supervisor = Supervisor(Path(home), models, server, gateway, console, verbose=verbose)
            supervisor.run(lambda: _announce(models, server, console))
    except KeyboardInterrupt:
        console.print("Stopped")
    except OSError as error:
        if remedy := shortage_remedy(error):
            raise LoraplexError(remedy) from None
        raise


@contextmanager
def _compiling(models: Sequence[TritonModel]) -> Iterator[None]:
    """The first time, the CPU kernels compile while models are fetched and Triton starts."""
    is_wanted = any(model.device == "cpu" for model in models)
    if not is_wanted or any(cache_root().glob("kernels-*/program.run-*")):
        yield
        return
    with start_compiling() as process:
        try:
            yield
        finally:
            process.kill()


def _fetch(settings: Settings) -> None:
    """A model from the hub whose config is refused fails before its weights are downloaded."""
    folder = locate_model(settings.model, weights=False)
    is_local = Path(settings.model).expanduser().is_dir()
    if not is_local and not is_native(read_object(folder / "config.json")):
        arguments = ["loraplex.models.choice", str(folder), json.dumps(settings.to_parameters())]
        check = subprocess.run([sys.executable, "-P", "-m", *arguments], capture_output=True)
        if check.returncode == 2:
            raise InvalidArgumentError(check.stdout.decode(errors="replace").strip())
    locate_model(settings.model)


def _as_served(model: TritonModel, server: ServerOptions) -> TritonModel:
    if server.strict:
        if (check := model.settings.check_adapters) not in (None, "strict"):
            raise InvalidArgumentError(
                f"--strict is set, and model {model.name} has check_adapters {check}: drop one"
            )
        model = replace(model, settings=replace(model.settings, check_adapters="strict"))
    if model.device == "auto" and version("torch").endswith("+cpu"):
        # Triton would choose a GPU that torch cannot use.
        model = replace(model, device="cpu")
    return model


def _with_store(model: TritonModel, server: ServerOptions, state: Path) -> TritonModel:
    """The gateway and the engines must agree on where adapters are kept."""
    settings = model.settings
    if server.load_from and not settings.adapters:
        (folder := state / "adapters" / model.name).mkdir(parents=True, exist_ok=True)
        settings = replace(settings, adapters=str(folder))
    if is_url(settings.adapters or "") and not settings.disk_cache_dir:
        settings = replace(settings, disk_cache_dir=str(cache_root() / "adapters"))
    open_registry(settings)  # so that a bad URL is named before the long wait
    return replace(model, settings=settings)


def _gateway_options(server: ServerOptions, state: Path | None) -> GatewayOptions:
    own = {option.name for option in fields(ServerOptions)}
    shared = {x.name: getattr(server, x.name) for x in fields(GatewayOptions) if x.name in own}
    shared["state"] = str(state) if state else None
    return GatewayOptions(server.url("grpc"), metrics_url=server.url("metrics"), **shared)


def _gateway_plan(models: Sequence[TritonModel], server: ServerOptions, state: Path) -> GatewayPlan:
    administration = {
        "settings": {model.name: model.settings.to_parameters() for model in models},
        "max_upload": SIZE("max_upload", server.max_upload),
        "keep_versions": server.keep_versions,
        "load_from": server.load_from,
    }
    return GatewayPlan(_gateway_options(server, state), administration)


def _check_gateway(server: ServerOptions) -> None:
    """So that a bad file is named before the long wait."""
    options = _gateway_options(server, Path(server.state) if server.state else None)
    if Keys(options).has_tenants and not server.state:
        ignored.warn("the tenants' usage is lost when the server stops. To keep it, set --state")
    Journal(options).close()
    if server.load_from is not None and not Path(server.load_from).is_dir():
        raise InvalidArgumentError(f"--load-from {server.load_from} is no folder")


def _check_ports(server: ServerOptions) -> None:
    """Triton binds only after loading the model. By then another server may have answered."""
    wanted = server.listeners
    if len({port for _, port in wanted.values()}) < len(wanted):
        raise InvalidArgumentError(f"{', '.join(wanted)} must all differ")
    for flag, (host, port) in wanted.items():
        listen(host, port, flag).close()


def _announce(models: Sequence[TritonModel], server: ServerOptions, console: Console) -> None:
    triton_version, running = ready.ask_server(models, server)
    for warning in ready.warnings(triton_version, running, server):
        ignored.warn(warning)
    if server.openai_port:
        console.print(f"OpenAI clients: {server.url('openai')}/v1", markup=False)
    print(ready.ready_line(running, server), flush=True)
