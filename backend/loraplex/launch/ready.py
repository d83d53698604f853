"""What `serve` says once it is up, from what Triton and the engines report of themselves."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import httpx

import loraplex_client
from loraplex.launch.exposure import old_triton_warning
from loraplex.launch.repository import TritonModel
from loraplex.launch.server_options import ServerOptions
from loraplex.runtime.gpus import present_gpu
from loraplex_client.inputs import DEFAULT_MODEL, DEFAULT_URL

_ASK_SECONDS = 20


class Running(NamedTuple):
    model: TritonModel
    devices: str
    precision: str
    generates: bool = True

    @classmethod
    def of(
        cls, model: TritonModel, info: Mapping[str, Any], config: Mapping[str, Any]
    ) -> "Running":
        """Only one instance gives `info`, so Triton's config tells of the others' GPUs."""
        gpus = [number for group in config["instance_group"] for number in group.get("gpus", ())]
        if info["device"] == "cpu":
            devices = "cpu"
        else:
            own = [rank["device"].removeprefix("cuda:") for rank in info["ranks"]]
            devices = "cuda:" + ",".join(map(str, gpus or model.gpus or own))
        rounding = info["quantize"] or info.get("weight_format")
        weights = f" with {rounding} weights" if rounding else ""
        way = f" ({info['model_impl']})"
        return cls(model, devices, info["dtype"] + weights + way, "generate" in info["tasks"])


def ask_server(
    models: Sequence[TritonModel], server: ServerOptions
) -> tuple[str | None, list[Running]]:
    """Triton's version, and the loaded models. A failure is the supervisor's to deal with."""
    url, version, running = server.url("http"), None, []
    try:
        with httpx.Client(base_url=url, trust_env=False, timeout=_ASK_SECONDS) as http:
            version = http.get("/v2").raise_for_status().json()["version"]
            for model in (model for model in models if model.load):
                config = http.get(f"/v2/models/{model.name}/config").raise_for_status().json()
                with loraplex_client.Client(url, model.name, _ASK_SECONDS) as client:
                    running.append(Running.of(model, client.info(), config))
    except (httpx.HTTPError, loraplex_client.LoraplexError):
        pass
    return version, running


def warnings(
    version: str | None, running: Sequence[Running], server: ServerOptions
) -> Iterator[str]:
    if version and (warning := old_triton_warning(version, server.address)):
        yield warning
    for model, devices, *_ in running:
        if model.device == "auto" and devices == "cpu" and (gpu := present_gpu()):
            yield (
                f"model {model.name} runs on the CPU, although this machine has a GPU ({gpu}). "
                "With --device cuda, `serve` fails with the reason instead"
            )


def ready_line(running: Sequence[Running], server: ServerOptions) -> str:
    names = [each.model.name for each in running]
    words = ["loraplex", "adapters" if names else "models"]
    if names and running[0].generates:
        words = ["loraplex", "generate", "Once upon a time"]
    if (url := server.url("grpc")) != DEFAULT_URL:
        words += ["--url", url]
    if names and names[0] != DEFAULT_MODEL:
        words += ["--name", names[0]]
    places = [f"on {each.devices} in {each.precision}" for each in running]
    if len(set(places)) > 1:
        where = ", ".join(f"{name} runs {place}" for name, place in zip(names, places, strict=True))
    else:
        where = f"Running {places[0]}" if places else "No model is loaded"
    return f"Ready. {where}. Try: {shlex.join(words)}"
