"""The files that hold a base model's tensors: safetensors or pickles, sharded or not."""

import zipfile
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.parsing import PLACEHOLDER_BYTES, read_object, refuse_placeholder
from loraplex.runtime.paths import ascii_alias

# In order of preference. Each may instead be shards, listed in NAME.index.json.
_WHOLE = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npz", ".h5", ".onnx")
UNGATHERED = (
    "It was probably saved under DeepSpeed ZeRO-3 or FSDP, while each process held only a part. "
    "Gather the weights and save it again. For ZeRO-3, set "
    "stage3_gather_16bit_weights_on_model_save, or run the checkpoint's zero_to_fp32.py"
)


class WeightFiles:
    """Its tensors are backed by the files, so copy one to keep it. Safe to read from any thread."""

    def __init__(self, folder: Path) -> None:
        # A pickle from before torch 1.6 cannot be mapped, and is too slow to read for each tensor.
        self._read_old_pickle = lru_cache(1)(_unpickle)
        self._paths = {name: path for path in _list_files(folder) for name in self._names_in(path)}
        if not self._paths:
            raise InvalidArgumentError(f"the weights in {folder} hold no tensor")
        self.names = self._paths.keys()

    def read(self, name: str) -> torch.Tensor:
        # Opened each time, so that pages already copied do not stay mapped.
        path = self._paths[name]
        if path.suffix == ".bin":
            return self._read_pickle(path)[name].detach()
        with _open(path) as tensors:
            return tensors.get_tensor(name)

    def stop_caching(self) -> None:
        """Frees a file that had to be read whole, and keeps none from now on."""
        self._read_old_pickle = lru_cache(0)(_unpickle)

    def _names_in(self, path: Path) -> list[str]:
        try:
            with path.open("rb") as file:
                refuse_placeholder(file.read(PLACEHOLDER_BYTES), f"the model's {path.name}")
        except OSError as error:
            raise _unreadable(path, error.strerror) from None
        if path.suffix == ".bin":
            return list(self._read_pickle(path))
        with _open(path) as tensors:
            return tensors.keys()

    def _read_pickle(self, path: Path) -> dict[str, torch.Tensor]:
        return _unpickle(path, True) if zipfile.is_zipfile(path) else self._read_old_pickle(path)


def _list_files(folder: Path) -> list[Path]:
    for name in _WHOLE:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            shards = read_object(index).get("weight_map")
            if not isinstance(shards, dict):
                raise _unreadable(index, "it has no weight_map")
            return [folder / shard for shard in sorted(set(map(str, shards.values())))]
    raise InvalidArgumentError(
        f"{folder} has neither {' nor '.join(_WHOLE)}, nor an index of their shards. "
        f"{other_weights(folder)}Copy it again, or convert it with transformers' save_pretrained"
    )


def other_weights(folder: Path) -> str:
    """A sentence on what a folder holds in place of the weights that were looked for, if any."""
    names = [
        path.name + " (a broken link)" * (not path.exists())
        for path in sorted(folder.iterdir())
        if path.suffix in _SUFFIXES and path.name != "training_args.bin"
    ]
    return f"It holds {', '.join(names[:3])}{', ...' * (len(names) > 3)}. " if names else ""


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise _unreadable(path, error) from None


def _unpickle(path: Path, mapped: bool = False) -> dict[str, torch.Tensor]:
    try:
        with ascii_alias(path) as alias:
            tensors = torch.load(alias, map_location="cpu", weights_only=True, mmap=mapped)
        require_flat(tensors)
    except Exception as error:  # unpickling raises many kinds
        raise _unreadable(path, unpickling_fault(error)) from None
    return tensors


def _unreadable(path: Path, reason: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"cannot read the model's {path.name}: {reason}. Copy or download it again"
    )


def require_flat(loaded: object) -> None:
    if not isinstance(loaded, dict) or not all(map(torch.is_tensor, loaded.values())):
        raise ValueError("it is no flat dictionary of tensors")


def unpickling_fault(error: Exception) -> str:
    """torch's own message advises turning off `weights_only`, which would run the file's code."""
    reason = str(error).partition("\n")[0][:200]
    if "Weights only load failed" in reason:
        return "it holds objects other than tensors, which are never unpickled"
    return reason or type(error).__name__
