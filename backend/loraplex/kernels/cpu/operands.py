"""An operation's arguments, as words that Python writes once and compiled code reads."""

import struct
from typing import Annotated, Any, NamedTuple, get_args

import torch
from numba import types
from numba.extending import intrinsic

# Python gives a tensor, an address or None, and a kernel gets a pointer.
Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int64)]
Address = Annotated[Any, types.int64]


class Step(NamedTuple):
    """What differs between two runs of the same operations. See AttentionBatch and LoraBatch."""

    num_rows: int
    slots: Ints = None
    query_blocks: Ints = None
    num_query_blocks: int = 0
    pages: Ints = None
    rows: Ints = None
    num_adapted: int = 0
    segments: Ints = None
    num_segments: int = 0
    pool: Address = None
    tile_width: int = 0


def to_words(operands: Any) -> list[int]:
    """Of a NamedTuple. Its tensors must be contiguous, but for the pages of `kv`."""

    def word(kind: Any, value: Any) -> int:
        if kind is float:
            return struct.unpack("q", struct.pack("d", value))[0]
        return value.data_ptr() if isinstance(value, torch.Tensor) else int(value or 0)

    return list(map(word, operands.__annotations__.values(), operands))


def reader(kind: Any) -> Any:
    """The inverse of `to_words` for that NamedTuple, as a call from kernels on a pointer."""
    plain = {int: types.int64, float: types.float64}
    members = [plain.get(field) or get_args(field)[1] for field in kind.__annotations__.values()]
    result = types.NamedTuple(members, kind)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[0], context.get_value_type(result).as_pointer()))

    return intrinsic(lambda typing, words: (result(words), generate))
