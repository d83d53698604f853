"""A checkpoint's tensors by name, with each quantised matrix under the name of its plain form."""

from pathlib import Path

import torch

from loraplex.kernels.layout import DTYPES
from loraplex.layers.coded import Matrix
from loraplex.loading.quantized import read_scheme
from loraplex.loading.quantized.scheme import ACTIVATION_PARTS, Parts
from loraplex.loading.weight_files import UNGATHERED, WeightFiles
from loraplex.runtime.errors import InvalidArgumentError


class Stored:
    """A `StoredTensors`. They are backed by the files, so copy one to keep it.

    Safe to read from any thread.
    """

    def __init__(self, folder: Path) -> None:
        self.files, self.scheme = WeightFiles(folder), read_scheme(folder)
        self.coded: dict[str, Parts] = self._find_coded()
        hidden = {key for parts in self.coded.values() for key in parts.keys.values()}
        if self.scheme:
            hidden |= {key for key in self.files.names if key.endswith(ACTIVATION_PARTS)}
        self.names = (self.files.names - hidden) | self.coded.keys()

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """Widens it if it is quantised. Only a plain tensor can be read without its shape."""
        if self.scheme and (parts := self.coded.get(name)):
            if len(shape) != 2:
                raise parts.damaged(f"{name} is quantised, and transformers has to rearrange it")
            return self.scheme.read(parts, *shape).dense()
        tensor = self.files.read(name)
        if shape and tensor.shape != shape:
            fault = f"the model's {name} is {list(tensor.shape)}"
            if not tensor.numel() or tensor.ndim == 1 < len(shape):
                raise InvalidArgumentError(f"{fault}, not {list(shape)}. {UNGATHERED}")
            raise InvalidArgumentError(f"{fault}, but its config implies {list(shape)}")
        if tensor.dtype.itemsize == 1 and tensor.is_floating_point():
            raise _not_plain(name, tensor)
        return tensor

    def read_floats(self, name: str, *shape: int) -> torch.Tensor:
        if (tensor := self.read(name, *shape)).dtype not in (*DTYPES, torch.float64):
            raise _not_plain(name, tensor)
        return tensor

    def matrix(self, name: str, rows: int, columns: int, *, transposed: bool = False) -> Matrix:
        """Quantisers turn a Conv1D into a Linear, so `transposed` is true only of plain tensors."""
        if self.scheme and (parts := self.coded.get(name)):
            return self.scheme.read(parts, rows, columns)
        if transposed:
            return self.read_floats(name, columns, rows).T
        return self.read_floats(name, rows, columns)

    def expert(
        self, name: str, index: int, count: int, rows: int, columns: int, *, transposed: bool
    ) -> Matrix:
        if self.scheme and (parts := self.coded.get(name)):
            return self.scheme.read_expert(parts, index, (count, rows, columns))
        if transposed:
            return self.read_floats(name, count, columns, rows)[index].T
        return self.read_floats(name, count, rows, columns)[index]

    def _find_coded(self) -> dict[str, Parts]:
        if (scheme := self.scheme) is None:
            return {}
        stems: dict[str, dict[str, str]] = {}
        for key in self.files.names:
            if ending := next(filter(key.endswith, scheme.ENDINGS), None):
                stems.setdefault(key.removesuffix(ending), {})[ending] = key
        for stem, keys in stems.items():
            if f"{stem}.weight" in self.files.names:
                keys[".weight"] = f"{stem}.weight"
        found = (Parts(stem, keys, self.files.read) for stem, keys in stems.items())
        return {parts.stem + scheme.NAME_ENDING: parts for parts in found}


def _not_plain(name: str, tensor: torch.Tensor) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the model's {name} is {tensor.dtype}: not implemented without the scales of a known "
        "quantization_config. Restore its config.json, or serve an unquantised copy"
    )
