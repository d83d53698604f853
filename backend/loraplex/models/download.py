"""Finds a model's folder, fetching it from the hub if need be. Imports no torch."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

from loraplex.errors import InvalidArgumentError, NotFoundError
from loraplex.models.families import check_family
from loraplex.parsing import read_object

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
# In order of preference.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
# Some repositories hold second copies of the model, in other formats.
_COPIES = ["original/*", "onnx/*", "openvino/*", "runs/*"]


def locate_model(model: str, *, weights: bool = True) -> Path:
    folder = Path(model).expanduser()
    is_local = folder.is_dir()
    if not is_local:
        folder = _download(model, _SMALL_FILES)
    if not (folder / "config.json").exists():
        is_adapter = (folder / "adapter_config.json").exists()
        hint = ". It holds an adapter: name its base model instead" if is_adapter else ""
        raise InvalidArgumentError(f"{model} has no config.json{hint}")
    check_family(read_object(folder / "config.json"))
    for pattern in _WEIGHTS if weights and not is_local else ():
        folder = _download(model, [pattern])
        if any(folder.glob(pattern)):
            break
    return folder


def _download(model: str, patterns: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                model, allow_patterns=patterns, ignore_patterns=_COPIES
            )
        )
    except HFValidationError:
        raise NotFoundError(f"the model {model!r} is neither a folder nor a hub id") from None
    except RepositoryNotFoundError:
        raise NotFoundError(
            f"the model {model!r} is not a folder, and the hub does not offer it. "
            "If it is private or gated, set HF_TOKEN"
        ) from None
    except Exception as error:  # the HTTP library's errors come through as they are
        reason = str(error).strip().partition("\n")[0]
        raise NotFoundError(
            f"the model {model!r} is not a folder, and could not be downloaded: {reason}"
        ) from error
