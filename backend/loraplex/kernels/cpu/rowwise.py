"""The operations that treat each token on its own: norm, activation, RoPE and the KV write."""

import numpy as np

from loraplex.kernels.cpu.compiler import kernel, parallel, routine
from loraplex.kernels.cpu.simd import (
    LANES,
    Array,
    Pointer,
    exp,
    lane_sum,
    load,
    scratch,
    splat,
    start,
    store,
)
from loraplex.kernels.layout import MAX_HEAD_DIM, PAGE_TOKENS

# Tokens in a task. A page's worth, so that threads seldom write keys into the same cache lines.
_ROWS = PAGE_TOKENS


@routine
def _rms_norm(out: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> None:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        part = load(x + i, width - i)
        squares = squares + part * part
    factor = splat(1 / np.sqrt(lane_sum(squares) / width + eps))
    for i in range(0, width, LANES):
        left = width - i
        store(out + i, load(x + i, left) * factor * load(weight + i, left), left)


@routine
def _add(out: Pointer, extra: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store(out + i, load(out + i, width - i) + load(extra + i, width - i), width - i)


@routine
def _centre(out: Pointer, x: Pointer, width: int) -> None:
    total = splat(0.0)
    for i in range(0, width, LANES):
        total = total + load(x + i, width - i)
    mean = splat(lane_sum(total) / width)
    for i in range(0, width, LANES):
        store(out + i, load(x + i, width - i) - mean, width - i)


@parallel
def _norm_rows(
    task: int, out: Array, residual: Array, update: Array, weight: Array, bias: Array, eps: float
) -> None:
    width = out.shape[1]
    for row in range(task * _ROWS, min(len(out), (task + 1) * _ROWS)):
        x, result = start(residual) + row * width, start(out) + row * width
        if len(update):
            _add(x, start(update) + row * width, width)
        if len(bias):
            _centre(result, x, width)
            _rms_norm(result, result, start(weight), width, eps)
            _add(result, start(bias), width)
        else:
            _rms_norm(result, x, start(weight), width, eps)


@kernel
def add_norm(
    threads: int, out: Array, residual: Array, update: Array, weight: Array, bias: Array, eps: float
) -> None:
    """See Kernels.add_norm. An absent update or bias is an empty one."""
    _norm_rows(threads, -(-len(out) // _ROWS), (out, residual, update, weight, bias, eps))


@parallel
def _activate_rows(task: int, out: Array, x: Array, linear: float, cubic: float) -> None:
    width = out.shape[1]
    for row in range(task * _ROWS, min(len(out), (task + 1) * _ROWS)):
        source, target = start(x) + row * x.shape[1], start(out) + row * width
        for i in range(0, width, LANES):
            left = width - i
            gate = load(source + i, left)
            result = gate / (splat(1.0) + exp(gate * (splat(-linear) - splat(cubic) * gate * gate)))
            if x.shape[1] > width:
                result = result * load(source + (width + i), left)
            store(target + i, result, left)


@kernel
def activate(threads: int, out: Array, x: Array, linear: float, cubic: float) -> None:
    """See Kernels.activate. It is gated if `out` is the narrower."""
    _activate_rows(threads, -(-len(out) // _ROWS), (out, x, linear, cubic))


@routine
def _rotate(out: Pointer, x: Pointer, angles: Pointer, half: int) -> None:
    for i in range(0, half, LANES):
        left = half - i
        first, second = load(x + i, left), load(x + (half + i), left)
        cos, sin = load(angles + i, left), load(angles + (half + i), left)
        store(out + i, first * cos - second * sin, left)
        store(out + (half + i), second * cos + first * sin, left)


@parallel
def _rotate_rows(
    task: int,
    queries: Array,
    qkv: Array,
    rope: Array,
    qk_norm: Array,
    eps: float,
    kv: Array,
    slots: Array,
) -> None:
    num_tokens, num_heads, dim = queries.shape
    num_kv_heads = kv.shape[2]
    work = scratch(MAX_HEAD_DIM)
    for row in range(task * _ROWS, min(num_tokens, (task + 1) * _ROWS)):
        angles = start(rope) + row * dim
        page_id, slot = divmod(slots[row], PAGE_TOKENS)
        page = start(kv) + page_id * (kv.strides[0] // 4)
        for head in range(num_heads + 2 * num_kv_heads):
            x, kv_head = start(qkv) + (row * qkv.shape[1] + head * dim), head - num_heads
            stored = page + kv_head * PAGE_TOKENS * dim
            if kv_head >= num_kv_heads:
                for i in range(0, dim, LANES):
                    store(stored + (slot * dim + i), load(x + i, dim - i), dim - i)
                continue
            if len(qk_norm):
                _rms_norm(work, x, start(qk_norm) + (0 if kv_head < 0 else dim), dim, eps)
                x = work
            if kv_head < 0:
                _rotate(start(queries) + (row * num_heads + head) * dim, x, angles, dim // 2)
            else:
                _rotate(work, x, angles, dim // 2)
                for i in range(dim):
                    stored[i * PAGE_TOKENS + slot] = work[i]


@kernel
def rotate_and_store(
    threads: int,
    queries: Array,
    qkv: Array,
    rope: Array,
    qk_norm: Array,
    eps: float,
    kv: Array,
    slots: Array,
) -> None:
    """See Kernels.rotate_and_store. No norm is one with no rows."""
    args = (queries, qkv, rope, qk_norm, eps, kv, slots)
    _rotate_rows(threads, -(-len(qkv) // _ROWS), args)
