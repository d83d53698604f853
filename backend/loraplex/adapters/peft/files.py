"""The files of an adapter's folder: noticing that they changed, and reading them."""

import io
import math
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from loraplex.kernels.memory import reserve
from loraplex.loading.weight_files import UNGATHERED, require_flat, unpickling_fault
from loraplex.registry.files import ADAPTER_FILES, SEALED, WEIGHTS_FILES
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.parsing import PLACEHOLDER_BYTES, parse_object, refuse_placeholder

try:
    # SHA-256 took over three times as long, and a third of the time to load an adapter.
    from blake3 import blake3 as _new_hash
except ImportError:  # `make gpu-check` runs with nothing installed
    from hashlib import sha256 as _new_hash  # type: ignore[assignment]

# Files that changed more lately than this may be part of a copy that is still going on.
SETTLE_SECONDS = 1.0

# One buffer is kept for the next file, since fresh memory costs as much as the read itself.
_SPARE_BYTES = 64 * 2**20
_spare: deque[torch.Tensor] = deque(maxlen=1)

_INDICES = ".paca_indices"  # the one tensor of whole numbers
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


class FileStamp(NamedTuple):
    """Changes when the file does. A copy can keep the modification time, but not the ctime."""

    inode: int
    size: int
    modified: int
    changed: int


class Stamp(dict[str, FileStamp]):
    """Of the files that matter, by name."""

    is_sealed = False

    @classmethod
    def of(cls, folder: Path) -> "Stamp":
        stamp = cls()
        stamp.is_sealed = folder.parent.name == SEALED
        try:
            names = set(os.listdir(folder))  # noqa: PTH208
        except OSError:
            return stamp
        for name in (name for name in ADAPTER_FILES if name.partition("/")[0] in names):
            try:
                s = (folder / name).stat()
            except OSError:
                continue
            stamp[name] = FileStamp(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)
        return stamp

    @property
    def weights_file(self) -> str | None:
        return next((name for name in WEIGHTS_FILES if name in self), None)

    @property
    def weights_bytes(self) -> int:
        return self[self.weights_file].size if self.weights_file else 0

    def is_settled(self) -> bool:
        return not any(self._fresh())

    def is_partly_fresh(self) -> bool:
        """As in the middle of an overwrite, when a new config may lie beside old weights."""
        return len(set(self._fresh())) == 2

    def _fresh(self) -> list[bool]:
        now = time.time()
        ages = () if self.is_sealed else (now - file.changed / 1e9 for file in self.values())
        return [abs(age) < SETTLE_SECONDS for age in ages]


@contextmanager
def file_bytes(path: Path) -> Iterator[torch.Tensor]:
    """The bytes are good until the block ends.

    Read, not mapped: a mapped file that is overwritten would crash the process.
    """
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            buffer = _spare.pop() if size <= _SPARE_BYTES else reserve(size)
        except IndexError:
            buffer = reserve(_SPARE_BYTES)
        size = file.readinto(buffer[:size].numpy().data)
    yield buffer[:size]
    if len(buffer) == _SPARE_BYTES:
        _spare.append(buffer)


def content_digest(files: Mapping[str, Any]) -> str:
    """Of the names and the bytes."""
    digest = _new_hash()
    for name, content in files.items():
        digest.update(f"{name} {len(content)} ".encode())
        digest.update(content)
    return digest.hexdigest()


def parse_tensors(name: str, data: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensors may be views of `data`."""
    refuse_placeholder(data[:PLACEHOLDER_BYTES].numpy().tobytes(), name)
    try:
        tensors = _parse_pickle(data) if name.endswith(".bin") else _parse_safetensors(data)
    except _NotFloatError as error:
        raise InvalidArgumentError(
            f"in {name}, {error}, not floating point. Save the adapter alone and unquantised, "
            "with PEFT's save_pretrained"
        ) from None
    except Exception as error:  # unpickling raises many kinds
        reason = unpickling_fault(error)
        raise InvalidArgumentError(
            f"{name} is cut off, damaged or in another format ({reason}). Save or copy it again"
        ) from None
    if not tensors:
        raise InvalidArgumentError(
            f"{name} holds no tensor. It was probably saved under DeepSpeed ZeRO-3 or FSDP, or "
            "with state_dict overridden. Save it again, from the whole state dict"
        )
    for key, tensor in tensors.items():
        # AdaLoRA may prune a module to no rank at all.
        if not tensor.numel() and f"{key.rpartition('.lora_')[0]}.lora_E" not in tensors:
            raise InvalidArgumentError(f"in {name}, {key} is empty. {UNGATHERED}")
    # bf16 holds every 8-bit float exactly.
    return {key: t.bfloat16() if t.itemsize == 1 else t for key, t in tensors.items()}


class _NotFloatError(Exception):
    pass


def _parse_pickle(data: torch.Tensor) -> dict[str, torch.Tensor]:
    tensors = torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=True)
    require_flat(tensors)
    for key, tensor in tensors.items():
        if tensor.dtype not in _DTYPES.values() and not str(key).endswith(_INDICES):
            raise _NotFloatError(f"{key} is {tensor.dtype}")
        if tensor.layout != torch.strided or tensor.is_meta:
            raise ValueError(f"{key} is sparse, or was saved without its values")
    return {str(key): tensor.detach().resolve_neg() for key, tensor in tensors.items()}


def _parse_safetensors(data: torch.Tensor) -> dict[str, torch.Tensor]:
    """The library would copy every tensor while it holds the GIL, which stalls the engine."""
    array = data.numpy()
    body = 8 + int.from_bytes(array[:8].tobytes(), "little")
    if body > len(array):
        raise ValueError("its header runs past its end")
    header = parse_object(array[8:body].tobytes(), "its header")
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        known = {"I64": torch.int64, "I32": torch.int32} if key.endswith(_INDICES) else _DTYPES
        if entry["dtype"] not in known:
            raise _NotFloatError(f"{key} is {entry['dtype']}")
        dtype, (start, end) = known[entry["dtype"]], entry["data_offsets"]
        if not 0 <= start <= end <= len(array) - body:
            raise ValueError(f"{key} runs past its end")
        if end - start != math.prod(entry["shape"]) * dtype.itemsize:
            raise ValueError(f"{key} is not of the size of its shape")
        raw = array[body + start : body + end]
        raw = raw.copy() if (body + start) % dtype.itemsize else raw
        flat = torch.frombuffer(raw, dtype=dtype) if len(raw) else torch.empty(0)
        tensors[key] = flat.view(entry["shape"])
    return tensors
