"""How a step and the pool look to the kernels. Every back end reads these same tables."""

import enum
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from loraplex.kernels.memory import reserve

PAGE_TOKENS = 16
# The largest head, and the most query heads on one KV head, that the kernels have room for.
MAX_HEAD_DIM = 256
MAX_GROUP_SIZE = 128
# The slot of a token that only pads a step. Its KV is written nowhere.
NO_SLOT = -1
# In `Coding.order`, a column that only pads a group. Its input counts as zero.
NO_COLUMN = -1
QUERY_BLOCK_SIZE, SEGMENT_SIZE = 5, 4

# An adapter's matrices are cut into blocks of at most this many ranks.
RANK_BLOCK = 16
# Tile rows are padded with zeros to a multiple of this, so that vector loads are aligned.
ROW_ALIGN = 16

# An adapter's table is int64. It opens with one header for each target of the model:
FIRST_BLOCK, NUM_BLOCKS, BLOCK_SIZE, AFFINE, HEADER_SIZE = range(5)
# A target's blocks lie side by side from FIRST_BLOCK. Each is the fields below, then the pool
# offset in bytes of each of its A tiles, then of each of its B tiles. SCALE holds a float32's
# bits. A CONSTANT block is a bias: its A tiles are not read, and x @ A.T counts as 1.
# AFFINE is 0, or where the tiles are listed of an fp32 matrix of two rows: gains and shifts.
RANK, SCALE, DTYPE, CONSTANT, TILES = range(5)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

# The CPU kernels load whole vectors at a tile's edge, and drop the lanes that lie past it.
_OVERREAD = 256


@dataclass(frozen=True)
class PageShape:
    """One page holds PAGE_TOKENS tokens of keys and values for a group of layers, or tiles."""

    num_layers: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def kv_shape(self) -> tuple[int, ...]:
        return (self.num_layers, 2, self.num_kv_heads, PAGE_TOKENS, self.head_dim)

    @property
    def kv_bytes(self) -> int:
        return torch.Size(self.kv_shape).numel() * self.dtype.itemsize

    @property
    def num_bytes(self) -> int:
        """Whole multiples of the smallest fp32 tile, so that even a toy model's page holds one."""
        smallest_tile = RANK_BLOCK * ROW_ALIGN * 4
        return -(-self.kv_bytes // smallest_tile) * smallest_tile

    @property
    def tile_width(self) -> int:
        """Columns in a tile. A quarter of a page at most, which bounds the waste at its end."""
        columns = self.num_bytes // (4 * RANK_BLOCK * 4)
        return max(ROW_ALIGN, min(2048, 1 << max(columns, 1).bit_length() - 1))


class Pool:
    """The bytes that the KV cache and the resident adapters share. Nothing is initialised.

    A page's unused slots may hold anything, NaN included, so kernels must not let them through.
    """

    def __init__(self, page: PageShape, num_pages: int, device: torch.device) -> None:
        self.page = page
        self.tile_width = page.tile_width
        size = num_pages * page.num_bytes
        if device.type == "cpu":
            memory = reserve(size + _OVERREAD)
        else:
            memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.pages = memory[:size].view(num_pages, page.num_bytes)
        kv = self.pages[:, : page.kv_bytes].view(page.dtype).unflatten(1, page.kv_shape)
        # For each layer of a group [pages, 2, kv heads, PAGE_TOKENS, head_dim]. The order of the
        # last two axes is each back end's own affair, since it both writes and reads them.
        self.kv = kv.unbind(1)


class CacheSlot(NamedTuple):
    """Where one layer keeps its keys and values. Layers of one group share pages and a window."""

    group: int
    layer: int  # within a page


@dataclass(frozen=True)
class AttentionBatch:
    """Where a step's tokens sit in their sequences and in the pool. All int64."""

    positions: torch.Tensor  # [tokens]
    # [groups, tokens] page * PAGE_TOKENS + offset: where the token's KV goes
    slots: torch.Tensor
    # [groups, blocks, QUERY_BLOCK_SIZE] runs of consecutive tokens of one sequence: first row,
    # number of rows, first position, where in `pages` the sequence's first page would be, and the
    # end of the picture that the tokens are part of, or 0
    query_blocks: torch.Tensor
    pages: torch.Tensor  # the sequences' page lists, without the pages that have left a window
    query_block_tokens: int  # no query block is longer
    group: int = 0  # that a kernel is to read

    def of(self, group: int) -> "AttentionBatch":
        return self if group == self.group else replace(self, group=group)


@dataclass(frozen=True)
class LoraBatch:
    """A step's rows, grouped by adapter. Rows of the base model are in no segment. All int64."""

    rows: torch.Tensor  # [adapted rows] a permutation that makes each adapter's rows adjacent
    # [segments, SEGMENT_SIZE] runs of `rows` with one adapter: start, length, the address of its
    # table, and the rows' expert. Expert e's targets follow those of the e before it
    segments: torch.Tensor
    segment_rows: int  # no segment is longer
    max_blocks: int  # no target of these adapters has more rank blocks
    tables: tuple[torch.Tensor, ...]  # held, so that those addresses stay good
    owners: torch.Tensor  # [rows] 0 for the base model, or 1 + the adapter's first segment


class Code(enum.IntEnum):
    """What a quantised matrix holds for each weight."""

    NIBBLE = 0  # an index into 16 values
    INT8 = 1
    FP8 = 2


@dataclass(frozen=True)
class Coding:
    """weight = value * scale + offset, with a scale and an offset for each group of a row."""

    code: Code
    depth: int  # columns, which are a multiple of 4
    group_size: int  # a multiple of 4 too. A row's last group may be short
    scales: torch.Tensor  # [out, groups] in one of DTYPES, in the back end's layout
    offsets: torch.Tensor | None  # as the scales
    scaled_offsets: bool  # weight = (value + offset) * scale instead
    values: torch.Tensor | None  # [16] fp32, for nibbles. Without them, a nibble is its own value
    rounding: torch.dtype | None  # of each weight, if the format says so. It then has no offsets
    order: torch.Tensor | None  # [depth] int32: the input of each column, if they are reordered


@dataclass(frozen=True)
class Linear:
    """A base matrix in its back end's layout. Its output is one slice for each LoRA target."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    in_features: int
    widths: tuple[int, ...]  # at most three, as for q, k and v
    first_target: int  # slice i is target first_target + i
    scales: torch.Tensor | None = None  # if the weight is int8: one for each output, in fp32
    coding: Coding | None = None  # if the weight is codes
    # Slices that are stored in different ways, and so multiplied apart. `weight` is then empty.
    parts: tuple["Linear", ...] = ()
    input_target: int | None = None  # whose gains scale the inputs, if it has one

    @property
    def num_bytes(self) -> int:
        """Of the matrix, with all that decodes it."""
        own = self.coding
        tensors = (self.weight, *((own.scales, own.offsets, own.order) if own else ()))
        size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        return size + sum(part.num_bytes for part in self.parts)


class Experts(NamedTuple):
    """One matrix of each expert of a mixture."""

    linears: tuple[Linear, ...]
    table: torch.Tensor | None  # by which the back end finds them all in one launch, if it can


@dataclass(frozen=True)
class Norm:
    """An RMS norm or, if it has a bias, a layer norm. Its vectors are fp32 on every back end."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    eps: float
    target: int = 0


class Activation(NamedTuple):
    """f(x) = x * sigmoid(x * (linear + cubic * x * x)), which covers SiLU and GELU's tanh form."""

    linear: float
    cubic: float
    gated: bool  # a row is a gate and then an up, and the result is f(gate) * up


SILU = Activation(1.0, 0.0, gated=True)
GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), gated=True)


class Attention(NamedTuple):
    """How one layer scores its keys."""

    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    cap: float | None = None  # a score s becomes cap * tanh(s / cap)
    # ALiBi: [heads] in fp32, on the device. A score then loses slope * (its key's distance).
    slopes: torch.Tensor | None = None
    # [heads] in fp32, on the device: the score of one more key, whose value is zero.
    sinks: torch.Tensor | None = None
    sees_pictures: bool = False  # a picture's tokens also see its later ones
