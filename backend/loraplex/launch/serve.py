"""`loraplex serve`: fetch the models, write their repository, and hand over to the supervisor."""

import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from rich.console import Console
from rich.markup import escape

from loraplex.errors import InvalidArgumentError, LoraplexError, shortage_remedy
from loraplex.launch.repository import TritonModel, write_model
from loraplex.launch.server_options import ServerOptions
from loraplex.launch.supervisor import Supervisor, catch_signals
from loraplex.models.download import locate_model
from loraplex.values import parse_size
from loraplex_client.gateway.access import Keys
from loraplex_client.gateway.command import GatewayOptions, listen
from loraplex_client.inputs import DEFAULT_MODEL, DEFAULT_URL


def serve(models: Sequence[TritonModel], server: ServerOptions, *, verbose: bool) -> None:
    """Returns when a signal asks it to."""
    console, gateway = (
        Console(stderr=True, highlight=False, soft_wrap=True),
        _gateway(models, server),
    )
    _check_ports(server)
    Keys(gateway)  # so that a bad one is named before the long wait
    for model in models:
        if not model.load and not server.model_control:
            raise InvalidArgumentError(
                f"model {model.name} has load = false, so it needs --model-control to be loaded"
            )
    for warning in server.warnings():
        console.print(f"warning: {warning}", markup=False)
    catch_signals()
    try:
        with tempfile.TemporaryDirectory(prefix="loraplex-") as home:
            for model in models:
                console.print(f"Finding {escape(model.settings.model)}")
                locate_model(model.settings.model)
                if model.device == "auto" and version("torch").endswith("+cpu"):
                    # Triton would choose a GPU that torch cannot use.
                    model = replace(model, device="cpu")
                write_model(Path(home, "models"), model)
            supervisor = Supervisor(Path(home), models, server, gateway, console, verbose=verbose)
            names = [model.name for model in models if model.load]
            supervisor.run(lambda: _announce(names, server, console))
    except KeyboardInterrupt:
        console.print("Stopped")
    except OSError as error:
        if remedy := shortage_remedy(error):
            raise LoraplexError(remedy) from None
        raise


def _gateway(models: Sequence[TritonModel], server: ServerOptions) -> GatewayOptions:
    return GatewayOptions(
        url=server.url("grpc"),
        host=server.host,
        openai_port=server.openai_port,
        metrics_url=server.url("metrics"),
        api_key=server.api_key,
        keys=server.keys,
        allowed_origins=server.allowed_origins,
        admin_key=server.admin_key,
        adapter_folders={m.name: m.settings.adapters for m in models if m.settings.adapters},
        max_upload=parse_size(server.max_upload),
    )


def _check_ports(server: ServerOptions) -> None:
    """Triton binds only after loading the model. By then another server may have answered."""
    wanted = server.listeners
    if len({port for _, port in wanted.values()}) < len(wanted):
        raise InvalidArgumentError(f"{', '.join(wanted)} must all differ")
    for flag, (host, port) in wanted.items():
        listen(host, port, flag).close()


def _announce(names: Sequence[str], server: ServerOptions, console: Console) -> None:
    if server.openai_port:
        console.print(f"OpenAI clients: {server.url('openai')}/v1", markup=False)
    words = ["loraplex", *(["generate", "Once upon a time"] if names else ["models"])]
    if (url := server.url("grpc")) != DEFAULT_URL:
        words += ["--url", url]
    if names and names[0] != DEFAULT_MODEL:
        words += ["--name", names[0]]
    print(f"Ready. Try: {shlex.join(words)}", flush=True)
