"""Finds a model's folder, fetching it from the hub if need be."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

from loraplex.errors import InvalidArgumentError, LoraplexError, NotFoundError
from loraplex.models.families import check_supported
from loraplex.parsing import read_object

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
_WEIGHTS = ["model*.safetensors"]
# Some repositories hold second copies of the model, in other formats.
_COPIES = ["original/*", "onnx/*", "openvino/*", "runs/*"]


def locate_model(model: str) -> Path:
    """A model that cannot be served is refused before its weights are fetched."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        _check_config(folder)
        return folder
    try:
        _check_config(Path(huggingface_hub.hf_hub_download(model, "config.json")).parent)
        return Path(
            huggingface_hub.snapshot_download(
                model, allow_patterns=_SMALL_FILES + _WEIGHTS, ignore_patterns=_COPIES
            )
        )
    except LoraplexError:
        raise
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


def _check_config(folder: Path) -> None:
    if not (folder / "config.json").exists():
        is_adapter = (folder / "adapter_config.json").exists()
        hint = ". It holds an adapter: name its base model instead" if is_adapter else ""
        raise InvalidArgumentError(f"{folder} has no config.json{hint}")
    check_supported(read_object(folder / "config.json"))
