"""Paged attention that reads pages in place, with a running softmax over blocks of pages.

In a page, a head's keys are [head_dim, PAGE_TOKENS] and its values [PAGE_TOKENS, head_dim], so
that both products run along vectors with no sums across lanes.
"""

from typing import NamedTuple

import numpy as np
import torch

from loraplex.kernels.cpu import narrow
from loraplex.kernels.cpu.compiler import inlined, routine
from loraplex.kernels.cpu.microkernels import product_microkernel
from loraplex.kernels.cpu.operands import Address, Floats, Step
from loraplex.kernels.cpu.simd import (
    LANES,
    Pointer,
    address,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    scratch,
    splat,
    store,
)
from loraplex.kernels.cpu.team import SIZE, parallel
from loraplex.kernels.layout import (
    DTYPES,
    MAX_GROUP_SIZE,
    MAX_HEAD_DIM,
    PAGE_TOKENS,
    QUERY_BLOCK_SIZE,
)

# A task's query rows: the query block's tokens times the heads that share its KV head.
MAX_ROWS = MAX_GROUP_SIZE

_BLOCK_TOKENS = 8 * PAGE_TOKENS
_QUERY_SIZE, _SCORE_SIZE = MAX_ROWS * MAX_HEAD_DIM, MAX_ROWS * _BLOCK_TOKENS
# The microkernel for values reads a few vectors past their end.
_WIDENED_SIZE = (PAGE_TOKENS + 1) * MAX_HEAD_DIM
_FP32 = DTYPES.index(torch.float32)

_SCORE_ROWS = {16: 12, 8: 6, 4: 3}[LANES]
_VALUE_ROWS, _VALUE_VECTORS = (6, 4) if LANES == 16 else (6, 2)
_VALUE_COLUMNS = _VALUE_VECTORS * LANES
_score_microkernel = product_microkernel(_SCORE_ROWS, PAGE_TOKENS // LANES, (torch.float32,))
_value_microkernel = product_microkernel(_VALUE_ROWS, _VALUE_VECTORS, (torch.float32,))


class Attend(NamedTuple):
    """See Kernels.attention. No window is one longer than any sequence, and no cap is 0."""

    out: Floats
    queries: Floats
    kv: Address
    itemsize: int
    page_bytes: int
    group: int
    num_heads: int
    num_kv_heads: int
    dim: int
    scale: float
    window: int
    cap: float
    slopes: Floats
    sinks: Floats
    sees_pictures: int


@routine
def _score_page(
    scores: Pointer,
    q: Pointer,
    keys: Pointer,
    ahead: int,
    values: int,
    itemsize: int,
    num_rows: int,
    dim: int,
) -> None:
    for row in range(0, num_rows, _SCORE_ROWS):
        turn_bytes = 0 if row else PAGE_TOKENS * itemsize
        _score_microkernel(
            (scores + row * _BLOCK_TOKENS, _BLOCK_TOKENS),
            (q + row * dim, dim),
            (address(keys), PAGE_TOKENS, _FP32),
            (ahead, turn_bytes, values, turn_bytes),
            num_rows - row,
            dim,
            PAGE_TOKENS,
            False,
        )


@routine
def _add_page(
    sums: Pointer,
    weights: Pointer,
    values: Pointer,
    ahead: int,
    itemsize: int,
    num_rows: int,
    dim: int,
    num_tokens: int,
) -> None:
    for column in range(0, dim, _VALUE_COLUMNS):
        for row in range(0, num_rows, _VALUE_ROWS):
            _value_microkernel(
                (sums + (row * dim + column), dim),
                (weights + row * _BLOCK_TOKENS, _BLOCK_TOKENS),
                (address(values + column), dim, _FP32),
                (ahead + column * itemsize, 0 if row else dim * itemsize),
                num_rows - row,
                num_tokens,
                dim - column,
                True,
            )


@routine
def _cap(scores: Pointer, length: int, cap: float) -> None:
    """cap * tanh(score / cap)"""
    for i in range(0, length, LANES):
        grown = exp(load(scores + i, LANES) * splat(2 / cap))
        store(scores + i, (grown - splat(1.0)) / (grown + splat(1.0)) * splat(cap), LANES)


@routine
def _tilt(scores: Pointer, length: int, own: int, slope: float) -> None:
    """ALiBi, for a query whose own key is scores[own]."""
    for i in range(length):
        scores[i] += slope * np.float32(i - own)


@routine
def _soften(scores: Pointer, length: int, low: int, high: int, peak: float) -> tuple[float, float]:
    """Turns scores[low:high] into exp(score - new peak), and the rest of `length` into zeros.

    Returns the new peak and the sum.
    """
    for i in range(min(low, length)):
        scores[i] = -np.inf
    for i in range(max(high, 0), length):
        scores[i] = -np.inf
    peaks = splat(peak)
    for i in range(0, length, LANES):
        peaks = maximum(load(scores + i, LANES), peaks)
    peak = lane_max(peaks)
    total = splat(0.0)
    for i in range(0, length, LANES):
        weights = exp(load(scores + i, LANES) - splat(peak))
        store(scores + i, weights, LANES)
        total = total + weights
    return peak, lane_sum(total)


@routine
def _copy_scaled(out: Pointer, source: Pointer, factor: float, length: int) -> None:
    for i in range(0, length, LANES):
        store(out + i, load(source + i, length - i) * splat(factor), length - i)


@inlined
def _attend_head(task: int, step: Step, op: Attend) -> None:
    num_kv_heads, dim, window, cap = op.num_kv_heads, op.dim, op.window, op.cap
    number, head = divmod(task, num_kv_heads)
    query_block = step.query_blocks + (op.group * step.num_query_blocks + number) * QUERY_BLOCK_SIZE
    first_row, num_tokens, position = query_block[0], query_block[1], query_block[2]
    page_ids, picture_end = step.pages + query_block[3], query_block[4] * op.sees_pictures
    group = op.num_heads // num_kv_heads
    num_rows, end = num_tokens * group, max(position + num_tokens, picture_end)
    oldest_page, last_page = max(0, position + 1 - window) // PAGE_TOKENS, (end - 1) // PAGE_TOKENS
    page_bytes, itemsize, head_size = op.page_bytes, op.itemsize, PAGE_TOKENS * dim
    keys = op.kv + head * head_size * itemsize
    values = keys + num_kv_heads * head_size * itemsize

    q, sums, scores = scratch(_QUERY_SIZE), scratch(_QUERY_SIZE), scratch(_SCORE_SIZE)
    peaks, totals, widened = scratch(MAX_ROWS), scratch(MAX_ROWS), scratch(_WIDENED_SIZE)
    for token in range(num_tokens):
        source = op.queries + ((first_row + token) * num_kv_heads + head) * group * dim
        _copy_scaled(q + token * group * dim, source, np.float32(op.scale), group * dim)
    for row in range(num_rows):
        peaks[row], totals[row] = -1e30, 0
        if address(op.sinks):
            peaks[row], totals[row] = op.sinks[head * group + row % group], 1
    for i in range(num_rows * dim):
        sums[i] = 0

    # Blocks start at fixed positions, so that how a prompt was segmented changes no rounding.
    first_block = oldest_page * PAGE_TOKENS // _BLOCK_TOKENS * _BLOCK_TOKENS
    for block in range(first_block, end, _BLOCK_TOKENS):
        first_page = block // PAGE_TOKENS
        num_pages = min(_BLOCK_TOKENS // PAGE_TOKENS, last_page + 1 - first_page)
        num_gone = max(0, oldest_page - first_page)  # they may be another sequence's by now
        for i in range(num_gone, num_pages):
            at = page_ids[first_page + i] * page_bytes
            ahead = keys + page_ids[min(first_page + i + 1, last_page)] * page_bytes
            own = narrow.read(keys + at, itemsize, head_size, widened)
            _score_page(
                scores + i * PAGE_TOKENS, q, own, ahead, values + at, itemsize, num_rows, dim
            )
        for row in range(num_rows):
            if cap:
                _cap(scores + row * _BLOCK_TOKENS, num_pages * PAGE_TOKENS, cap)
            high = position + row // group + 1 - block
            if address(op.slopes):
                slope = op.slopes[head * group + row % group]
                _tilt(scores + row * _BLOCK_TOKENS, num_pages * PAGE_TOKENS, high - 1, slope)
            peak, total = _soften(
                scores + row * _BLOCK_TOKENS,
                num_pages * PAGE_TOKENS,
                high - window,
                max(high, picture_end - block),
                peaks[row],
            )
            decay = np.exp(peaks[row] - peak)
            peaks[row], totals[row] = peak, totals[row] * decay + total
            _copy_scaled(sums + row * dim, sums + row * dim, decay, dim)
        for i in range(num_gone, num_pages):
            at = page_ids[first_page + i] * page_bytes
            # The keys that come next: this head's in the next block, or else the next head's.
            ahead = page_ids[min(oldest_page + i, last_page)] * page_bytes + head_size * itemsize
            if block + _BLOCK_TOKENS < end:
                ahead = page_ids[min(first_page + num_pages + i, last_page)] * page_bytes
            # Slots past the end hold leftovers, and zero times NaN is NaN.
            filled = min(PAGE_TOKENS, end - block - i * PAGE_TOKENS)
            own = narrow.read(values + at, itemsize, head_size, widened)
            weights = scores + i * PAGE_TOKENS
            _add_page(sums, weights, own, keys + ahead, itemsize, num_rows, dim, filled)

    for row in range(num_rows):
        token, member = divmod(row, group)
        at = (((first_row + token) * num_kv_heads + head) * group + member) * dim
        _copy_scaled(op.out + at, sums + row * dim, np.float32(1) / totals[row], dim)


@parallel
def _attend(task: int, heads: int, step: Step, op: Attend) -> None:
    for head in range(task * heads, (task + 1) * heads):
        _attend_head(head, step, op)


@inlined
def attend(team: Pointer, step: Step, op: Attend) -> None:
    # A head prefetches the next, so one task takes all of a block's if there is enough work.
    heads = op.num_kv_heads if step.num_query_blocks >= 8 * team[SIZE] else 1
    _attend(team, step.num_query_blocks * op.num_kv_heads // heads, (heads, step, op))
