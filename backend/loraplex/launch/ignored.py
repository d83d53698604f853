"""Options that are valid, but do nothing beside the others. Each gets a warning."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from loraplex.launch.repository import TritonModel
from loraplex.launch.server_options import ServerOptions


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def by_serve(models: Sequence[TritonModel], server: ServerOptions) -> Iterator[str]:
    yield from _by_engines(models)
    for name in ("allowed_origins", "state", "request_log", "load_from", "reasoning"):
        if getattr(server, name) and not server.openai_port:
            flag = name.replace("_", "-")
            yield f"--{flag} does nothing, since --openai-port is 0 and there is no gateway"
    takes_uploads = server.admin_key is not None or server.keys or server.load_from
    for name in ("max_upload", "keep_versions"):
        if getattr(server, name) != getattr(ServerOptions, name) and not takes_uploads:
            flag = name.replace("_", "-")
            yield f"--{flag} does nothing, since there are no uploads without --admin-key"
    has_folder = server.load_from or any(model.settings.adapters for model in models)
    if server.admin_key is not None and not has_folder:
        yield "--admin-key allows uploads, but they will fail with no --adapters folder"


def by_init(models: Sequence[TritonModel], server: Mapping[str, Any]) -> Iterator[str]:
    """`server` is a config file's table of that name."""
    yield from _by_engines(models)
    if server:
        yield f"a repository cannot hold [server], so only `serve` obeys {', '.join(server)}"
    for model in models:
        if not model.load:
            yield (
                f"a repository cannot hold load = false. To leave {model.name} unloaded, give "
                "Triton --model-control-mode=explicit, and --load-model for each of the others"
            )
        if model.settings.step_timeout:
            yield "step_timeout does nothing under a stock Triton, which restarts no engine"
        if model.dialect and model.queue_delay_ms:
            yield "--queue-delay-ms does nothing, since a model from vLLM has no batcher"


def _by_engines(models: Sequence[TritonModel]) -> Iterator[str]:
    for settings in (model.settings for model in models):
        if settings.adapters and Path(settings.adapters, "adapter_config.json").is_file():
            yield (
                f"{settings.adapters} is itself an adapter, and --adapters serves only those "
                f"below it. To serve it, give --adapter NAME={settings.adapters}"
            )
