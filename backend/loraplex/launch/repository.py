"""Writes a Triton model repository."""

import re
from dataclasses import dataclass, fields
from pathlib import Path

from loraplex.errors import InvalidArgumentError, shown
from loraplex.serving.contract import INPUTS, OUTPUTS, Tensor
from loraplex.settings import Settings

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

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII):
            raise InvalidArgumentError(
                f"--name may hold letters, digits, '_', '.' and '-', not {shown(self.name)}"
            )
        if not re.fullmatch(r"auto|cpu|cuda(:\d+(,\d+)*)?", self.device):
            raise InvalidArgumentError(
                f"--device must be auto, cpu, cuda or a list such as cuda:0,1, "
                f"not {shown(self.device)}"
            )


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
        raise InvalidArgumentError(f"cannot write {folder}: {error.strerror}") from None
    return config


def render_config(model: TritonModel) -> str:
    kind, _, gpus = model.device.partition(":")
    group = f"count: {model.instances} kind: KIND_{'GPU' if kind == 'cuda' else kind.upper()}"
    values = model.settings.to_parameters()
    lines = [
        _HEADER,
        'backend: "python"',
        "model_transaction_policy { decoupled: true }",
        "",
        "# The batcher only groups arrivals. The engine forms its own batch at every step, and",
        "# bounds its own queue, so set no queue policy, priorities or preserve_ordering here.",
        "max_batch_size: 256",
        "dynamic_batching { }",
        "",
        "# Each instance is a process with its own copy of the weights. The count is per device.",
        f"instance_group [ {{ {group}{f' gpus: [ {gpus} ]' if gpus else ''} }} ]",
        "",
        "input [",
        ",\n".join(_tensor(tensor, is_input=True) for tensor in INPUTS),
        "]",
        "",
        "output [",
        ",\n".join(_tensor(tensor, is_input=False) for tensor in OUTPUTS),
        "]",
        "",
        "# An empty value means the default. Relative paths start at this file's folder.",
    ]
    for setting in fields(Settings):
        value = _quote(values[setting.name])
        lines += [
            f"# {setting.metadata['help']}",
            f'parameters {{ key: "{setting.name}" value {{ string_value: {value} }} }}',
        ]
    return "\n".join(lines) + "\n"


def _tensor(tensor: Tensor, *, is_input: bool) -> str:
    options = " optional: true" if is_input else ""
    options += " allow_ragged_batch: true" if is_input and tensor.length < 0 else ""
    shape = f"data_type: TYPE_{tensor.data_type} dims: [ {tensor.length} ]"
    return f'  {{ name: "{tensor.name}" {shape}{options} }}'


def _quote(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: f"\\{ord(match[0]):03o}", text) + '"'
