"""Writes a Triton model repository."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from loraplex.runtime.errors import InvalidArgumentError, shortage_remedy, shown
from loraplex.runtime.paths import is_url
from loraplex.runtime.settings import Settings
from loraplex.serving.contract import INPUTS, OUTPUTS, VLLM_INPUTS, VLLM_OUTPUTS, Tensor

_MODEL_PY = '''"""Triton loads this file. The model itself is in the loraplex package."""

from loraplex.serving.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''
_HEADER = "# A Loraplex model, as `loraplex init` writes it."


@dataclass(frozen=True)
class TritonModel:
    """One entry of a repository."""

    settings: Settings
    name: str = "loraplex"
    device: str = "auto"
    instances: int = 1  # on each device
    queue_delay_ms: float = 0.0
    load: bool = True  # when `serve` starts
    dialect: str = ""  # "vllm" for the tensors of Triton's vLLM backend

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII):
            raise InvalidArgumentError(
                f"--name may hold letters, digits, '_', '.' and '-', not {shown(self.name)}"
            )
        if not re.fullmatch(r"auto|cpu|cuda(:\d+(,\d+)*)?", str(self.device), re.ASCII):
            raise InvalidArgumentError(
                f"--device must be auto, cpu, cuda or a list such as cuda:0,1, "
                f"not {shown(self.device)}"
            )
        if len(self.gpus) % (size := self.settings.tensor_parallel):
            raise InvalidArgumentError(
                f"--tensor-parallel is {size}, so --device must list GPUs {size} at a time, "
                f"not {self.device}"
            )
        if not re.fullmatch(r"0*[1-9][0-9]*", str(self.instances)):
            raise InvalidArgumentError(
                f"--instances must be 1 or more, not {shown(self.instances)}"
            )
        if not re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?", str(self.queue_delay_ms)):
            raise InvalidArgumentError(
                f"--queue-delay-ms must be from 0 to 99999, not {shown(self.queue_delay_ms)}"
            )
        if not isinstance(self.load, bool):
            raise InvalidArgumentError(f"load must be true or false, not {shown(self.load)}")
        object.__setattr__(self, "instances", int(self.instances))
        object.__setattr__(self, "queue_delay_ms", float(self.queue_delay_ms))

    @classmethod
    def from_options(cls, name: str, options: Mapping[str, Any], home: Path) -> "TritonModel":
        """Paths that are relative to `home` become absolute, since Triton runs elsewhere."""
        own = {key: value for key, value in options.items() if key in OPTIONS}
        rest = {key: value for key, value in options.items() if key not in OPTIONS}
        settings = Settings.from_parameters(rest, also=OPTIONS).anchored(home)
        if settings.adapters and not (
            is_url(settings.adapters) or Path(settings.adapters).is_dir()
        ):
            fault = "is a file" if Path(settings.adapters).exists() else "does not exist"
            raise InvalidArgumentError(f"the adapter folder {settings.adapters} {fault}")
        return cls(settings, name, **own)

    @property
    def gpus(self) -> list[int]:
        """Those that `device` lists, if it does."""
        return [int(number) for number in re.findall(r"\d+", self.device)]


# What describes an entry, besides its name and the engine's settings.
OPTIONS = ("device", "instances", "queue_delay_ms", "load")


def write_model(repository: Path, model: TritonModel) -> Path:
    """Returns the path of config.pbtxt. Replaces an earlier Loraplex model, but no other."""
    folder = repository / model.name
    config = folder / "config.pbtxt"
    try:
        if config.exists() and not config.read_text(errors="replace").startswith(_HEADER):
            raise InvalidArgumentError(f"{folder} holds another model: choose another --name")
        (folder / "1").mkdir(parents=True, exist_ok=True)
        (folder / "1" / "model.py").write_text(_MODEL_PY)
        config.write_text(render_config(model), encoding="utf-8")
    except OSError as error:
        reason = shortage_remedy(error) or error.strerror
        raise InvalidArgumentError(f"cannot write {folder}: {reason}") from None
    return config


def render_config(model: TritonModel) -> str:
    values = model.settings.to_parameters()
    inputs, outputs = (VLLM_INPUTS, VLLM_OUTPUTS) if model.dialect else (INPUTS, OUTPUTS)
    lines = [
        _HEADER,
        'backend: "python"',
        "model_transaction_policy { decoupled: true }",
        "",
        *_batching(model),
        "",
        *_instance_group(model),
        "",
        "input [",
        ",\n".join(_tensor(tensor, is_input=True, ragged=not model.dialect) for tensor in inputs),
        "]",
        "",
        "output [",
        ",\n".join(_tensor(tensor, is_input=False) for tensor in outputs),
        "]",
        "",
        "# An empty value means the default. Relative paths start at this file's folder.",
    ]
    for setting in fields(Settings):
        lines += [f"# {setting.metadata['help']}", _parameter(setting.name, values[setting.name])]
    return "\n".join(lines) + "\n"


def _batching(model: TritonModel) -> list[str]:
    delay = round(model.queue_delay_ms * 1000)
    if model.dialect:
        return [
            "# The tensors are those of Triton's vLLM backend. The engine forms its own batches.",
            "max_batch_size: 0",
            _parameter("dialect", model.dialect),
        ]
    return [
        "# The batcher only groups arrivals. The engine forms its own batch at every step, and",
        "# bounds its own queue, so set no queue policy, priorities or preserve_ordering here.",
        "max_batch_size: 256",
        f"dynamic_batching {{ max_queue_delay_microseconds: {delay} }}",
    ]


def _instance_group(model: TritonModel) -> list[str]:
    kind, _, gpus = model.device.partition(":")
    if (size := model.settings.tensor_parallel) > 1 and kind != "cpu":
        count = model.instances * max(1, len(model.gpus) // size)
        return [
            "# Each instance takes the next tensor_parallel of the GPUs that `device` names.",
            f"instance_group [ {{ count: {count} kind: KIND_MODEL }} ]",
            _parameter("device", model.device),
        ]
    group = f"count: {model.instances} kind: KIND_{'GPU' if kind == 'cuda' else kind.upper()}"
    return [
        "# Each instance is a process with its own copy of the weights. The count is per device.",
        f"instance_group [ {{ {group}{f' gpus: [ {gpus} ]' if gpus else ''} }} ]",
    ]


def _parameter(name: str, value: str) -> str:
    return f'parameters {{ key: "{name}" value {{ string_value: {_quote(value)} }} }}'


def _tensor(tensor: Tensor, *, is_input: bool, ragged: bool = False) -> str:
    options = " optional: true" if is_input else ""
    options += " allow_ragged_batch: true" if ragged and tensor.length < 0 else ""
    shape = f"data_type: TYPE_{tensor.data_type} dims: [ {tensor.length} ]"
    return f'  {{ name: "{tensor.name}" {shape}{options} }}'


def _quote(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: f"\\{ord(match[0]):03o}", text) + '"'
