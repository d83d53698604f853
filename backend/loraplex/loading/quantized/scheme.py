"""What a scheme must do, and the steps that several share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import ClassVar

import torch

from loraplex.kernels.coding import unpack_codes
from loraplex.kernels.layout import DTYPES, Code
from loraplex.layers.coded import Coded
from loraplex.models.quantization import Quantization
from loraplex.runtime.errors import InvalidArgumentError

# Scales for rounding activations and the KV cache, which are not rounded here.
ACTIVATION_PARTS = (
    *(".input_scale", ".input_zero_point", ".output_scale", ".output_zero_point"),
    *(".activation_scale", ".k_scale", ".v_scale", ".kv_scale", ".q_scale"),
)


class Parts:
    """The tensors that hold one matrix, by the endings of their keys."""

    def __init__(
        self, stem: str, keys: Mapping[str, str], read: Callable[[str], torch.Tensor]
    ) -> None:
        self.stem, self.keys, self._read = stem, keys, read

    def __contains__(self, ending: str) -> bool:
        return ending in self.keys

    def take(self, ending: str, dtypes: Collection[torch.dtype] = (), *shape: int) -> torch.Tensor:
        """Checks the dtype and the shape, if they are given."""
        if ending not in self.keys:
            raise self.damaged(f"{self.stem}{ending} is missing")
        tensor, key = self._read(self.keys[ending]), self.keys[ending]
        if dtypes and tensor.dtype not in dtypes:
            raise self.damaged(f"{key} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if shape and tensor.shape != shape:
            raise self.damaged(f"{key} is {list(tensor.shape)}, where {list(shape)} was expected")
        return tensor

    def factors(self, ending: str, *shape: int) -> torch.Tensor:
        """Scales or offsets, in fp32."""
        tensor = self.take(ending, (*DTYPES, torch.float8_e8m0fnu), *shape).float()
        if not tensor.isfinite().all():
            raise self.damaged(f"{self.keys[ending]} holds NaN or infinity")
        return tensor

    def damaged(self, fault: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"the model's quantised weights cannot be read: {fault}. The checkpoint is damaged, "
            "is not its config's, or is a variant that is not implemented"
        )


class Scheme(ABC):
    # Endings that only the keys of a quantised matrix have. Its ".weight" joins them.
    ENDINGS: ClassVar[tuple[str, ...]]
    # What the matrix's name has after the stem that those keys share.
    NAME_ENDING: ClassVar[str] = ".weight"

    def __init__(self, quantization: Quantization) -> None:
        self.method, self.options = quantization

    @abstractmethod
    def read(self, parts: Parts, rows: int, columns: int) -> Coded:
        """Raises unless the parts are a whole matrix of that shape."""

    def read_expert(self, parts: Parts, expert: int, shape: tuple[int, int, int]) -> Coded:
        """One matrix of a stack."""
        raise parts.damaged(f"{parts.stem} holds all its experts in one {self.method} tensor")


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """A byte for each number of 4 or 8 bits along the last axis, from the low bits up."""
    packed = words.contiguous().view(torch.uint8)
    return unpack_codes(packed, Code.NIBBLE) if bits == 4 else packed


def count_bits(parts: Parts, words: int, count: int) -> int:
    """Of each of `count` numbers that fill that many 32-bit words."""
    for bits in (4, 8):
        if words == -(-count * bits // 32):
            return bits
    raise parts.damaged(f"{parts.stem} has {words} words for {count} numbers of 4 or 8 bits")


def in_groups(parts: Parts, length: int, count: int, sizes: Iterable[object]) -> torch.Tensor:
    """The group of each of `length` rows or columns, by the one of the config's sizes that fits."""
    fitting = {n for n in sizes if isinstance(n, int) and n > 0 and -(-length // n) == count}
    if count not in (1, length) and len(fitting) != 1:
        raise parts.damaged(
            f"{parts.stem} has {count} scales for {length} weights, which its config's group "
            "size does not give"
        )
    return torch.arange(length) // (min(fitting) if 1 < count < length else length // count)


def given_groups(parts: Parts, ending: str, columns: int, count: int) -> torch.Tensor:
    groups = parts.take(ending, (torch.int32, torch.int64), columns).long()
    if groups.min() < 0 or groups.max() >= count:
        raise parts.damaged(f"{parts.keys[ending]} names a group that has no scale")
    return groups


def with_zero_points(
    numbers: torch.Tensor,
    bits: int,
    zeros: torch.Tensor,
    scales: torch.Tensor,
    groups: torch.Tensor,
) -> Coded:
    """weight = (number - zero) * scale, where both are unsigned."""
    if bits == 8:
        offsets = 128 - zeros.float()
        return Coded(
            Code.INT8, numbers ^ 128, scales, groups, offsets if offsets.any() else None, True
        )
    return Coded(Code.NIBBLE, numbers, scales, groups, -zeros.float(), scaled_offsets=True)
