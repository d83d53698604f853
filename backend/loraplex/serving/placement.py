"""What config.pbtxt says of one instance: its settings, its device, and who else is on it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from loraplex.errors import InvalidArgumentError
from loraplex.paths import to_path
from loraplex.settings import Settings


@dataclass(frozen=True)
class Placement:
    instance: str
    settings: Settings
    device: str
    sharers: int


def read_placement(args: Mapping[str, str]) -> Placement:
    """`args` is what Triton passes to `initialize`."""
    config = json.loads(args["model_config"])
    if not config.get("model_transaction_policy", {}).get("decoupled"):
        raise InvalidArgumentError(
            "config.pbtxt needs model_transaction_policy { decoupled: true }"
        )
    if not config.get("max_batch_size"):
        raise InvalidArgumentError("config.pbtxt needs a max_batch_size above 0")
    parameters = {
        name: entry.get("string_value", "")
        for name, entry in config.get("parameters", {}).items()
        if not name.isupper()  # such as EXECUTION_ENV_PATH: the Python backend's own
    }
    # Paths are relative to config.pbtxt, so that it does not matter where Triton was started.
    settings = Settings.from_parameters(parameters).anchored(to_path(args["model_repository"]))

    # A CPU instance reports device 0, so the kind decides.
    kind, number = args["model_instance_kind"], int(args["model_instance_device_id"])
    if kind not in ("CPU", "GPU"):
        raise InvalidArgumentError(f"instance_group has KIND_{kind}: use KIND_CPU or KIND_GPU")
    sharers = sum(
        group["count"]
        for group in config["instance_group"]
        if group["kind"] == f"KIND_{kind}" and (kind == "CPU" or number in group["gpus"])
    )
    device = "cpu" if kind == "CPU" else f"cuda:{number}"
    return Placement(args["model_instance_name"], settings, device, sharers)
