"""x @ W.T for int8 weights, which are widened in registers and never written out."""

import torch
import triton
import triton.language as tl

from loraplex.kernels.layout import Linear


@triton.jit(do_not_specialize=["num_rows"])
def _multiply_int8(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    num_rows: int,
    width: tl.constexpr,
    depth: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * block_m + tl.arange(0, block_m)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * block_n + tl.arange(0, block_n)).to(tl.int64)
    total = tl.zeros((block_m, block_n), tl.float32)
    for first in range(0, depth, block_k):
        k = (first + tl.arange(0, block_k))[None, :]
        inputs = tl.load(x + rows * depth + k, (rows < num_rows) & (k < depth), 0.0)
        inside = (columns[:, None] < width) & (k < depth)
        # Exact, since even bf16 holds every whole number up to 256.
        weights = tl.load(weight + columns[:, None] * depth + k, inside, 0).to(inputs.dtype)
        total = tl.dot(inputs, tl.trans(weights), total, input_precision="ieee")
    total *= tl.load(scales + columns, columns < width, 0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)[None, :]
    inside = (rows < num_rows) & (columns[None, :] < width)
    tl.store(out + rows * width + columns[None, :], total.to(out.dtype.element_ty), inside)


def matmul(x: torch.Tensor, linear: Linear) -> torch.Tensor:
    """See Kernels.matmul."""
    width, depth = linear.weight.shape
    out = x.new_empty((len(x), width))
    # Few rows are bound by reading the weights, so they get many narrow programs.
    block_m, block_n, block_k = (16, 32, 128) if len(x) <= 32 else (64, 128, 64)
    _multiply_int8[triton.cdiv(len(x), block_m), triton.cdiv(width, block_n)](
        *(out, x, linear.weight, linear.scales, linear.bias, len(x)),
        *(width, depth, block_m, block_n, block_k),
    )
    return out
