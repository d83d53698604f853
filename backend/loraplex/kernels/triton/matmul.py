"""x @ W.T where cuBLAS has no way: for quantised weights, which are widened in registers and never
written out, and for all the experts of a mixture in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from loraplex.kernels import layout
from loraplex.kernels.layout import Code, Experts, Linear
from loraplex.kernels.triton import narrow_floats

_NIBBLE, _FP8 = tl.constexpr(int(Code.NIBBLE)), tl.constexpr(int(Code.FP8))
_NO_COLUMN = tl.constexpr(layout.NO_COLUMN)
_ROUNDINGS = {None: None, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# An expert's row of the table has the address of each tensor that `_tensors` lists.
_TABLE_WIDTH = tl.constexpr(6)


@triton.jit
def _decode(
    weight: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    inside: tl.tensor,
    depth: tl.constexpr,
    code: tl.constexpr,
    group_size: tl.constexpr,
    scaled_offsets: tl.constexpr,
    rounding: tl.constexpr,
) -> tl.tensor:
    """See Coding. Returns zero where it is not `inside`."""
    if code == _NIBBLE:
        pairs = tl.load(weight + columns * (depth // 2) + k // 2, inside, 0)
        nibbles = (pairs.to(tl.int32) >> (k % 2 * 4)) & 15
        result = nibbles.to(tl.float32) if values is None else tl.load(values + nibbles)
    elif code == _FP8:
        result = narrow_floats.from_fp8(tl.load(weight + columns * depth + k, inside, 0)).to(
            tl.float32
        )
    else:
        result = tl.load(weight + columns * depth + k, inside, 0).to(tl.int8).to(tl.float32)
    at = columns * tl.cdiv(depth, group_size) + k // group_size
    scale = tl.load(scales + at, inside, 0.0).to(tl.float32)
    result *= scale
    if offsets is not None:
        offset = tl.load(offsets + at, inside, 0.0).to(tl.float32)
        result += offset * scale if scaled_offsets else offset
    if rounding is not None:
        result = narrow_floats.round_to(result, rounding)
    return result


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    values: tl.tensor,
    order: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    num_rows: tl.tensor,
    width: tl.constexpr,
    in_features: tl.constexpr,
    depth: tl.constexpr,
    code: tl.constexpr,
    group_size: tl.constexpr,
    scaled_offsets: tl.constexpr,
    rounding: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
) -> None:
    """With a `table`, the grid's third axis is the expert, and the first one's tensors give only
    the types. With no `code`, the weights are floats, or int8 with a scale for each output."""
    first_row, end = (tl.program_id(0) * block_m).to(tl.int64), num_rows.to(tl.int64)
    if table is not None:
        first_row += tl.load(starts + tl.program_id(2))
        end = tl.load(starts + tl.program_id(2) + 1)
        own = table + tl.program_id(2) * _TABLE_WIDTH
        weight = tl.multiple_of(tl.load(own).to(weight.dtype), 16)
        if bias is not None:
            bias = tl.load(own + 1).to(bias.dtype)
        if scales is not None:
            scales = tl.load(own + 2).to(scales.dtype)
        if offsets is not None:
            offsets = tl.load(own + 3).to(offsets.dtype)
        if values is not None:
            values = tl.load(own + 4).to(values.dtype)
        if order is not None:
            order = tl.load(own + 5).to(order.dtype)
    columns = (tl.program_id(1) * block_n + tl.arange(0, block_n)).to(tl.int64)
    for row in range(first_row, end, tl.num_programs(0) * block_m):
        rows = (row + tl.arange(0, block_m)).to(tl.int64)[:, None]
        total = tl.zeros((block_m, block_n), tl.float32)
        for first in range(0, depth, block_k):
            k = (first + tl.arange(0, block_k))[None, :]
            source, is_real = k, k < depth
            if order is not None:
                source = tl.load(order + k, is_real, _NO_COLUMN)
                is_real = source != _NO_COLUMN
            inputs = tl.load(x + rows * in_features + source, (rows < end) & is_real, 0.0)
            inside = (columns[:, None] < width) & (k < depth)
            if code is None:  # exact for int8, since even bf16 holds every whole number up to 256
                weights = tl.load(weight + columns[:, None] * depth + k, inside, 0)
            else:
                weights = _decode(
                    weight,
                    scales,
                    offsets,
                    values,
                    columns[:, None],
                    k,
                    inside,
                    depth,
                    code,
                    group_size,
                    scaled_offsets,
                    rounding,
                )
            weights = tl.trans(weights.to(inputs.dtype))
            total = tl.dot(inputs, weights, total, input_precision="ieee")
        if code is None and scales is not None:
            total *= tl.load(scales + columns, columns < width, 0.0)[None, :]
        if bias is not None:
            total += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)[None, :]
        stored = (rows < end) & (columns[None, :] < width)
        tl.store(out + rows * width + columns[None, :], total.to(out.dtype.element_ty), stored)


def matmul(x: torch.Tensor, linear: Linear) -> torch.Tensor:
    """See Kernels.matmul."""
    return _launch(x, linear, None, None)


def matmul_experts(x: torch.Tensor, experts: Experts, starts: torch.Tensor) -> torch.Tensor:
    """See Kernels.matmul_experts."""
    return _launch(x, experts.linears[0], experts.table, starts)


def stack(linears: Sequence[Linear]) -> Experts:
    """One launch has one set of types and constants, so the experts must all have the same."""
    forms = {
        (*_constants(linear), *(x if x is None else x.dtype for x in _tensors(linear)))
        for linear in linears
    }
    experts = Experts(tuple(linears), None)
    if len(forms) > 1 or any(linear.parts for linear in linears):
        return experts
    table = [[0 if x is None else x.data_ptr() for x in _tensors(linear)] for linear in linears]
    return experts._replace(table=torch.tensor(table, device=linears[0].weight.device))


def _launch(
    x: torch.Tensor, linear: Linear, table: torch.Tensor | None, starts: torch.Tensor | None
) -> torch.Tensor:
    width, count = sum(linear.widths), 1 if table is None else len(table)
    out, usual_rows = x.new_empty((len(x), width)), triton.cdiv(len(x), count)
    # Few rows are bound by reading the weights, so they get many narrow programs.
    block_m, block_n, block_k = (16, 32, 128) if usual_rows <= 32 else (64, 128, 64)
    if linear.coding:  # each weight in flight also has a scale, and any more would spill
        block_n, block_k = min(block_n, 64), block_k // 2
    _multiply[triton.cdiv(usual_rows, block_m), triton.cdiv(width, block_n), count](
        *(out, x, *_tensors(linear), table, starts, len(x), width, linear.in_features),
        *(*_constants(linear), block_m, block_n, block_k),
    )
    return out


def _tensors(linear: Linear) -> tuple[torch.Tensor | None, ...]:
    if (own := linear.coding) is None:
        return linear.weight, linear.bias, linear.scales, None, None, None
    return linear.weight, linear.bias, own.scales, own.offsets, own.values, own.order


def _constants(linear: Linear) -> tuple[object, ...]:
    if (own := linear.coding) is None:
        return linear.in_features, None, None, None, None
    return own.depth, int(own.code), own.group_size, own.scaled_offsets, _ROUNDINGS[own.rounding]
