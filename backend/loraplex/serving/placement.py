"""What config.pbtxt says of one instance: its settings, its devices, and who else is on them."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.paths import to_path
from loraplex.runtime.settings import Settings


@dataclass(frozen=True)
class Placement:
    model: str
    instance: str
    speaks_vllm: bool
    num_instances: int
    settings: Settings
    device: str
    sharers: int


def generation_of(args: Mapping[str, str]) -> str:
    """Differs from that of an earlier load of the model, if Triton replaces that one."""
    # A change to the instance groups alone keeps the old instances.
    config = json.loads(args["model_config"]) | {"instance_group": None}
    return hashlib.sha256(repr(config).encode()).hexdigest()[:16]


def read_placement(args: Mapping[str, str], num_gpus: int) -> Placement:
    """`args` is what Triton passes to `initialize`."""
    config, name = json.loads(args["model_config"]), args["model_instance_name"]
    if not config.get("model_transaction_policy", {}).get("decoupled"):
        raise InvalidArgumentError(
            "config.pbtxt needs model_transaction_policy { decoupled: true }"
        )
    parameters = {
        key: entry.get("string_value", "")
        for key, entry in config.get("parameters", {}).items()
        if not key.isupper()  # such as EXECUTION_ENV_PATH: the Python backend's own
    }
    dialect = parameters.pop("dialect", "")
    if dialect not in ("", "vllm") or bool(dialect) == bool(config.get("max_batch_size")):
        raise InvalidArgumentError(
            "config.pbtxt needs a max_batch_size above 0, or 0 with the parameter dialect: vllm"
        )
    total = sum(g["count"] * max(1, len(g.get("gpus", ()))) for g in config["instance_group"])
    named = (args["model_name"], name, bool(dialect), total)
    # A CPU instance reports device 0, so the kind decides.
    kind, number = args["model_instance_kind"], int(args["model_instance_device_id"])
    device = parameters.pop("device", "")
    if device and kind != "MODEL":
        raise InvalidArgumentError("the parameter 'device' needs an instance_group of KIND_MODEL")
    # Paths are relative to config.pbtxt, so that it does not matter where Triton was started.
    settings = Settings.from_parameters(parameters).anchored(to_path(args["model_repository"]))

    groups = [group for group in config["instance_group"] if group["kind"] == f"KIND_{kind}"]
    count = sum(group["count"] for group in groups if kind != "GPU" or number in group["gpus"])
    # One instance's check of the adapters speaks for the others.
    is_later = any(name == f"{g['name']}_{i}" for g in groups for i in range(1, g["count"]))
    is_later |= kind == "GPU" and number != groups[0]["gpus"][0]
    check = "off" if is_later else settings.check_adapters or "warn"
    settings = replace(settings, check_adapters=check)
    if kind == "MODEL":
        teams = _teams(device or "auto", settings.tensor_parallel, num_gpus)
        team = _ordinal(name, groups) % len(teams)
        return Placement(*named, settings, teams[team], len(range(team, count, len(teams))))
    if kind == "GPU" and settings.tensor_parallel > 1:
        raise InvalidArgumentError("tensor_parallel on GPUs needs an instance_group of KIND_MODEL")
    return Placement(*named, settings, "cpu" if kind == "CPU" else f"cuda:{number}", count)


def _teams(device: str, size: int, num_gpus: int) -> list[str]:
    """The GPUs, `size` at a time. Triton allows no list of them in a KIND_MODEL group."""
    if device == "cpu" or (device == "auto" and not num_gpus):
        return ["cpu"]
    if not re.fullmatch(r"auto|cuda(:\d+(,\d+)*)?", device):
        raise InvalidArgumentError(
            f"device must be auto, cpu, cuda or a list such as cuda:0,1, not {shown(device)}"
        )
    gpus = re.findall(r"\d+", device) or [str(number) for number in range(num_gpus)]
    teams = [",".join(gpus[end - size : end]) for end in range(size, len(gpus) + 1, size)]
    # With too few GPUs, the engine says what is missing.
    return [f"cuda:{team}" for team in teams] or [device]


def _ordinal(name: str, groups: list[dict[str, Any]]) -> int:
    """Triton tells an instance only its name: its group's, and then its number in the group."""
    names = [f"{group['name']}_{i}" for group in groups for i in range(group["count"])]
    return names.index(name if name in names else f"{name}_0")
