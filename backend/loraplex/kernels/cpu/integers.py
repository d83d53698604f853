"""Products in whole numbers, for `--quantize w8a8`.

One instruction multiplies pairs of int16 and adds each pair: VNNI's, or else SSE2's and its wider
forms. Before VNNI, the 8-bit instruction is no quicker and saturates. So inputs keep 16 bits, with
one scale for each row, and a language model's few huge inputs cost the rest little precision.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch.nn import functional

from loraplex.kernels.cpu import simd
from loraplex.kernels.cpu.simd import I32, I64, LANES, VECTOR, Pointer, load, maximum, splat
from loraplex.kernels.cpu.team import parallel

_INTS, _SHORTS = ir.VectorType(I32, LANES), ir.VectorType(ir.IntType(16), 2 * LANES)
_INSTRUCTIONS = {16: ("+avx512bw", "avx512.pmaddw.d.512"), 8: ("+avx2", "avx2.pmadd.wd")}
_FEATURE, _INSTRUCTION = _INSTRUCTIONS.get(LANES, ("+sse2", "sse2.pmadd.wd"))
_HAS_VNNI = {16: "+avx512vnni", 8: "+avxvnni"}.get(LANES) in simd.FEATURES
_LARGEST_INPUT = 32000.0
# Rounding adds at most a half to each input, so with weights up to 127 no sum reaches 2 ** 31.
_LARGEST_TOTAL = 16e6
_shorts_at = simd.pointer_to(types.int16)


def pack(weight: torch.Tensor) -> torch.Tensor:
    """int8 [out, in] as [out, pairs] in int16, which is then laid out as any other matrix."""
    return functional.pad(weight, (0, weight.shape[1] % 2)).contiguous().view(torch.int16)


@parallel
def round_rows(task: int, tasks: int, num_rows: int, out: Pointer, x: Pointer, depth: int) -> None:
    """A row of `out` is a word for each pair of inputs, and then their scale."""
    pairs = (depth + 1) // 2
    for row in range(num_rows * task // tasks, num_rows * (task + 1) // tasks):
        source, target = x + row * depth, out + row * (pairs + 1)
        peaks = totals = splat(0.0)
        for i in range(0, depth, LANES):
            part = load(source + i, depth - i)
            sizes = maximum(part, splat(0.0) - part)
            peaks, totals = maximum(sizes, peaks), totals + sizes
        peak, scale = simd.lane_max(peaks), simd.lane_sum(totals) / _LARGEST_TOTAL
        if peak / _LARGEST_INPUT > scale:  # and a NaN stays, to show in the result
            scale = peak / _LARGEST_INPUT
        target[pairs - 1], target[pairs] = 0, scale
        factor, shorts = (
            np.float32(1 / scale if scale > 1e-37 else 0),
            _shorts_at(simd.address(target)),
        )
        for i in range(depth):
            shorts[i] = np.int32(np.rint(source[i] * factor))


def emit_weight_pairs(builder: Any, address: Any, turn: Any) -> list[Any]:
    kind = ir.VectorType(ir.IntType(8), 2 * LANES)
    first = builder.gep(builder.inttoptr(address, kind.as_pointer()), [builder.mul(turn, I64(2))])
    halves = (builder.load(builder.gep(first, [I64(i)]), align=1) for i in range(2))
    return [builder.sext(half, _SHORTS) for half in halves]


def emit_add_pairs(builder: Any, total: Any, inputs: Any, weights: Any) -> None:
    """`total` and `inputs` are typed as floats."""
    cell = builder.bitcast(total, _INTS.as_pointer())
    if _HAS_VNNI:
        # No sum saturates. But for Intel, LLVM splits the plain form into two slower instructions.
        name = f"llvm.x86.avx512.vpdpwssds.{32 * LANES}"
        factors = (builder.bitcast(factor, _INTS) for factor in (inputs, weights))
        builder.store(simd.emit_call(builder, name, _INTS, builder.load(cell), *factors), cell)
        return
    inputs = builder.bitcast(inputs, _SHORTS)
    if _FEATURE in simd.FEATURES:
        sums = simd.emit_call(builder, f"llvm.x86.{_INSTRUCTION}", _INTS, inputs, weights)
    else:
        wide = ir.VectorType(I32, 2 * LANES)
        products = builder.mul(builder.sext(inputs, wide), builder.sext(weights, wide))
        orders = (_INTS(list(range(i, 2 * LANES, 2))) for i in range(2))
        sums = builder.add(*(builder.shuffle_vector(products, products, own) for own in orders))
    sums = builder.add(builder.load(cell), sums)
    if _FEATURE in simd.FEATURES:  # or LLVM regroups the sums of several turns, and spills them
        sums = builder.asm(ir.FunctionType(_INTS, [_INTS]), "", "=v,0", [sums], False)
    builder.store(sums, cell)


def emit_to_floats(builder: Any, totals: Sequence[Any], scale: Any) -> None:
    for total in totals:
        whole = builder.load(builder.bitcast(total, _INTS.as_pointer()))
        scaled = builder.fmul(builder.sitofp(whole, VECTOR), simd.emit_splat(builder, scale))
        builder.store(scaled, total)
