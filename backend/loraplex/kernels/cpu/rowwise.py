"""The operations that treat each token on its own: norm, activation, RoPE and the KV write."""

from typing import NamedTuple

import numpy as np

from loraplex.kernels.cpu import narrow
from loraplex.kernels.cpu.compiler import inlined, routine
from loraplex.kernels.cpu.operands import Address, Floats, Step
from loraplex.kernels.cpu.simd import (
    LANES,
    Pointer,
    address,
    exp,
    lane_sum,
    load,
    scratch,
    splat,
    store,
)
from loraplex.kernels.cpu.team import SIZE, parallel
from loraplex.kernels.layout import MAX_HEAD_DIM, PAGE_TOKENS

# A task with fewer numbers than this is done before another thread could take it.
_LEAST_WORK = 8192


class AddNorm(NamedTuple):
    """See Kernels.add_norm."""

    out: Floats
    residual: Floats
    update: Floats
    width: int
    weight: Floats
    bias: Floats
    eps: float


class Activate(NamedTuple):
    """See Kernels.activate."""

    out: Floats
    x: Floats
    width: int  # of `out`
    gated: int
    linear: float
    cubic: float


class RotateAndStore(NamedTuple):
    """See Kernels.rotate_and_store."""

    queries: Floats
    qkv: Floats
    rope: Floats
    qk_norm: Floats
    eps: float
    kv: Address
    itemsize: int
    page_bytes: int
    group: int
    num_heads: int
    num_kv_heads: int
    dim: int


@inlined
def task_rows(threads: int, num_rows: int, width: int) -> int:
    """At most a page's worth, with which threads seldom write keys into the same cache lines."""
    return min(PAGE_TOKENS, max(-(-num_rows // threads), -(-_LEAST_WORK // width)))


@routine
def clear(out: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store(out + i, splat(0.0), width - i)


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
def add_to(out: Pointer, extra: Pointer, width: int) -> None:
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
def _norm_rows(task: int, rows: int, num_rows: int, op: AddNorm) -> None:
    width = op.width
    for row in range(task * rows, min(num_rows, (task + 1) * rows)):
        x, result = op.residual + row * width, op.out + row * width
        if address(op.update):
            add_to(x, op.update + row * width, width)
        if address(op.bias):
            _centre(result, x, width)
            _rms_norm(result, result, op.weight, width, op.eps)
            add_to(result, op.bias, width)
        else:
            _rms_norm(result, x, op.weight, width, op.eps)


@inlined
def add_norm(team: Pointer, step: Step, op: AddNorm) -> None:
    rows = task_rows(team[SIZE], step.num_rows, op.width)
    _norm_rows(team, -(-step.num_rows // rows), (rows, step.num_rows, op))


@parallel
def _activate_rows(task: int, rows: int, num_rows: int, op: Activate) -> None:
    width, linear, cubic = op.width, splat(-op.linear), splat(op.cubic)
    for row in range(task * rows, min(num_rows, (task + 1) * rows)):
        source, target = op.x + row * width * (1 + op.gated), op.out + row * width
        for i in range(0, width, LANES):
            left = width - i
            gate = load(source + i, left)
            result = gate / (splat(1.0) + exp(gate * (linear - cubic * gate * gate)))
            if op.gated:
                result = result * load(source + (width + i), left)
            store(target + i, result, left)


@inlined
def activate(team: Pointer, step: Step, op: Activate) -> None:
    rows = task_rows(team[SIZE], step.num_rows, op.width)
    _activate_rows(team, -(-step.num_rows // rows), (rows, step.num_rows, op))


@routine
def _rotate(out: Pointer, x: Pointer, angles: Pointer, half: int) -> None:
    for i in range(0, half, LANES):
        left = half - i
        first, second = load(x + i, left), load(x + (half + i), left)
        cos, sin = load(angles + i, left), load(angles + (half + i), left)
        store(out + i, first * cos - second * sin, left)
        store(out + (half + i), second * cos + first * sin, left)


@parallel
def _rotate_rows(task: int, rows: int, step: Step, op: RotateAndStore) -> None:
    num_heads, num_kv_heads, dim = op.num_heads, op.num_kv_heads, op.dim
    work, all_heads = scratch(MAX_HEAD_DIM), num_heads + 2 * num_kv_heads
    for row in range(task * rows, min(step.num_rows, (task + 1) * rows)):
        angles = op.rope + row * dim
        page_id, slot = divmod(step.slots[op.group * step.num_rows + row], PAGE_TOKENS)
        page, itemsize = op.kv + page_id * op.page_bytes, op.itemsize
        for head in range(all_heads):
            x, kv_head = op.qkv + (row * all_heads + head) * dim, head - num_heads
            stored = page + kv_head * PAGE_TOKENS * dim * itemsize
            if kv_head >= num_kv_heads:
                narrow.write(stored + slot * dim * itemsize, itemsize, 1, x, dim)
                continue
            if address(op.qk_norm):
                _rms_norm(work, x, op.qk_norm + (0 if kv_head < 0 else dim), dim, op.eps)
                x = work
            if kv_head < 0:
                _rotate(op.queries + (row * num_heads + head) * dim, x, angles, dim // 2)
            else:
                _rotate(work, x, angles, dim // 2)
                narrow.write(stored + slot * itemsize, itemsize, PAGE_TOKENS, work, dim)


@inlined
def rotate_and_store(team: Pointer, step: Step, op: RotateAndStore) -> None:
    rows = task_rows(team[SIZE], step.num_rows, (op.num_heads + 2 * op.num_kv_heads) * op.dim)
    _rotate_rows(team, -(-step.num_rows // rows), (rows, step, op))
