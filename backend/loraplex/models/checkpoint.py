"""Reads a base model's tensors by name, from safetensors files, sharded or not."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from loraplex.errors import InvalidArgumentError
from loraplex.kernels.layout import DTYPES
from loraplex.parsing import read_object

# Old checkpoints carry these buffers, which transformers also works out afresh.
_DERIVED = (".rotary_emb.inv_freq",)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        if (folder / "model.safetensors").exists():
            files = ["model.safetensors"]
        elif index.exists():
            files = sorted(set(read_object(index).get("weight_map", {}).values()))
        else:
            raise InvalidArgumentError(
                f"{folder} has neither model.safetensors nor {index.name}. "
                "Load the model in transformers and call save_pretrained to convert it"
            )
        self._files: dict[str, Path] = {}
        for file in files:
            with _open(folder / file) as tensors:
                self._files |= dict.fromkeys(tensors.keys(), folder / file)
        if not self._files:
            raise InvalidArgumentError(f"the weights in {folder} hold no tensor")
        self._unread = {name for name in self._files if not name.endswith(_DERIVED)}

    @property
    def dtype(self) -> torch.dtype:
        """That of the embedding, the first of the large matrices."""
        name = max(self._files, key=lambda name: "embed" in name)
        with _open(self._files[name]) as tensors:
            dtype = tensors.get_slice(name)[:1].dtype
        return dtype if dtype in DTYPES else torch.float32

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor is backed by the file, so copy it to keep it."""
        if name not in self._files:
            raise InvalidArgumentError(f"the model's weights lack {name}")
        # Opened each time, so that pages already copied do not stay mapped.
        with _open(self._files[name]) as tensors:
            tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise InvalidArgumentError(
                f"the model's {name} is {list(tensor.shape)}, but its config implies {list(shape)}"
            )
        if tensor.dtype not in (*DTYPES, torch.float64):
            raise InvalidArgumentError(f"the model's {name} is {tensor.dtype}: not implemented")
        self._unread.discard(name)
        return tensor

    def require_all_read(self) -> None:
        """A tensor left over is a part of the model that the decoder would silently skip."""
        if self._unread:
            raise InvalidArgumentError(
                f"the model's weights hold {len(self._unread)} tensors that its architecture "
                f"does not use, such as {min(self._unread)}"
            )


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise InvalidArgumentError(f"cannot read the model's {path.name}: {error}") from None
