"""Finds a model's folder, fetching it from the hub if need be. Imports no torch."""

import contextlib
import logging
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError

from loraplex.loading import hub
from loraplex.runtime.errors import InvalidArgumentError, NotFoundError
from loraplex.runtime.parsing import PLACEHOLDER_BYTES, read_object, refuse_placeholder

log = logging.getLogger(__name__)

_CONFIG = "config.json"
# The code is run only with trust_remote_code.
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*.tiktoken", "*.py"]
_SMALL_FILES += ["?_Dense/model.safetensors"]  # sentence-transformers' layers
# In order of preference.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
# Some repositories hold second copies of the model, in other formats.
_COPIES = ["original/*", "onnx/*", "openvino/*", "runs/*"]
_TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
# These are read only where there is no tokenizer.json.
_OLD_TOKENIZER_FILES = ("merges.txt", "tokenizer.model", "vocab.json")


def locate_model(model: str, *, weights: bool = True) -> Path:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        return _fetch(model, weights)
    _check_folder(model, folder)
    if weights and (folder / "adapter_config.json").exists():
        log.warning(
            "%s also holds an adapter, which is not applied. Serve it with --adapter NAME=%s",
            model,
            folder,
        )
    return folder


def refuse_text_placeholders(folder: Path, whose: str) -> None:
    """transformers would blame their format, or take a Git LFS pointer for a chat template."""
    is_old = not (folder / "tokenizer.json").exists()
    for name in _TOKENIZER_FILES + _OLD_TOKENIZER_FILES * is_old:
        with contextlib.suppress(OSError), (folder / name).open("rb") as file:
            refuse_placeholder(file.read(PLACEHOLDER_BYTES), f"{whose} {name}")


def _check_folder(model: str, folder: Path) -> None:
    if not (folder / _CONFIG).exists():
        hint = "Name a model in transformers' format, as save_pretrained writes it"
        if (folder / "adapter_config.json").exists():
            hint = "It holds an adapter: name its base model instead"
        elif inner := sorted([*folder.glob(f"*/{_CONFIG}"), *folder.glob(f"*/*/{_CONFIG}")]):
            hint = f"Name a model's own folder, such as {inner[0].parent}"
        raise InvalidArgumentError(f"{model} has no {_CONFIG}. {hint}")
    read_object(folder / _CONFIG)
    refuse_text_placeholders(folder, "the model's")


def _fetch(model: str, weights: bool) -> Path:
    try:
        return _download(model, weights)
    except InvalidArgumentError:
        raise
    except HFValidationError:
        kind = "a file" if Path(model).expanduser().exists() else "missing"
        raise NotFoundError(
            f"the model {model!r} is neither a folder nor a hub id: "
            f"{Path(model).expanduser().absolute()} is {kind}"
        ) from None
    except Exception as error:  # the HTTP library's errors come through as they are
        reason = hub.explain(error)
    folder = hub.cached_snapshot(model, _CONFIG)
    if folder is None or (weights and not any(any(folder.glob(name)) for name in _WEIGHTS)):
        raise NotFoundError(
            f"the model {model!r} is not a folder, is not in the hub's cache"
            f"{' with its weights' if folder else ''}, and could not be downloaded: {reason}"
        )
    if weights:
        log.warning("%s is read from the cache, as it could not be downloaded: %s", model, reason)
    _check_folder(model, folder)
    return folder


def _download(model: str, weights: bool) -> Path:
    def snapshot(patterns: list[str]) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                model, allow_patterns=patterns, ignore_patterns=_COPIES, endpoint=hub.endpoint()
            )
        )

    # A snapshot's first request has no time limit, and a gated repository would let it pass.
    with contextlib.suppress(RemoteEntryNotFoundError):
        hub.latest_commit(model, _CONFIG)
    folder = snapshot(_SMALL_FILES)
    _check_folder(model, folder)
    for pattern in _WEIGHTS if weights else ():
        folder = snapshot([pattern])
        if any(folder.glob(pattern)):
            break
    return folder
