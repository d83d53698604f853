"""Paged attention. A program takes one query block, for all the query heads of one KV head."""

from functools import cache

import torch
import triton
import triton.language as tl

from loraplex.kernels import layout
from loraplex.kernels.layout import Attention, AttentionBatch
from loraplex.kernels.triton import narrow_floats

_PAGE_TOKENS = tl.constexpr(layout.PAGE_TOKENS)
_QUERY_BLOCK_SIZE = tl.constexpr(layout.QUERY_BLOCK_SIZE)
_LOG2_E = 1.4426950408889634
_BASE_2 = tl.constexpr(_LOG2_E)
_MAX_SPLITS = 16
# Programs that keep an H200 busy. Twice as many made short sequences 80% slower.
_ENOUGH_PROGRAMS = 512


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["query_blocks"])
def _attend(
    out: tl.tensor,
    log_totals: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    query_blocks: tl.tensor,
    pages: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    scale: float,
    window: int,
    page_stride: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    cap: tl.constexpr,
    sees_pictures: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_d: tl.constexpr,
) -> None:
    """The third grid axis splits the keys. If it does, `out` is [rows, splits, dim]."""
    # Last blocks first: a prompt's later queries have the most keys to read.
    query_block = query_blocks + (tl.num_programs(0) - 1 - tl.program_id(0)) * _QUERY_BLOCK_SIZE
    head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    num_tokens, position = (
        tl.load(query_block + 1).to(tl.int32),
        tl.load(query_block + 2).to(tl.int32),
    )
    page_ids = pages + tl.load(query_block + 3)
    members, channels = tl.arange(0, block_m), tl.arange(0, block_d)[None, :]
    token = members // group
    row = ((tl.load(query_block) + token) * kv_heads + head) * group + members % group
    real = (token < num_tokens)[:, None] & (channels < dim)
    q = tl.load(queries + row[:, None] * dim + channels, real, 0.0)

    if slopes is not None:
        slope = tl.load(slopes + head * group + members % group) * _BASE_2
    end, oldest = position + num_tokens, tl.maximum(position + 1 - window, 0)
    if sees_pictures:
        picture_end = tl.load(query_block + 4).to(tl.int32)
        end = tl.maximum(end, picture_end)
    first = oldest // block_n * block_n
    span = tl.cdiv(end - first, block_n * splits) * block_n
    first += split * span
    peak = tl.full((block_m,), -1e30, tl.float32)
    total = tl.zeros((block_m,), tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head * group + members % group) * _BASE_2, peak)
        total += tl.where(split == 0, 1.0, 0.0)
    sums = tl.zeros((block_m, block_d), tl.float32)
    for block in range(first, tl.minimum(first + span, end), block_n):
        seen = block + tl.arange(0, block_n)
        # Older pages may be another sequence's by now, and slots past the end hold leftovers.
        is_live = (seen >= oldest) & (seen < end)
        page = tl.load(page_ids + seen // _PAGE_TOKENS, is_live, 0)
        slot = page * page_stride + (head * _PAGE_TOKENS + seen % _PAGE_TOKENS) * dim
        filled = is_live[:, None] & (channels < dim)
        keys = tl.load(kv + slot[:, None] + channels, filled, 0.0)
        values = tl.load(kv + kv_heads * _PAGE_TOKENS * dim + slot[:, None] + channels, filled, 0.0)
        if kv.dtype.element_ty == tl.uint8:
            keys, values = narrow_floats.from_fp8(keys), narrow_floats.from_fp8(values)
        keys, values = keys.to(q.dtype), values.to(q.dtype)
        scores = scale * tl.dot(q, tl.trans(keys), input_precision="ieee")
        if cap > 0:
            scores = cap * (2 * tl.sigmoid(2 / cap * scores) - 1)  # cap * tanh(scores / cap)
        distance = (position + token)[:, None] - seen[None, :]
        if slopes is not None:
            scores -= slope[:, None] * distance.to(tl.float32)
        is_seen = distance >= 0
        if sees_pictures:
            is_seen |= (seen < picture_end)[None, :]
        scores = tl.where(is_seen & (distance < window), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        sums = tl.dot(
            weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee"
        )

    total = tl.where(total == 0, 1.0, total)  # a split with no keys: its peak gives it no weight
    row = row * splits + split
    result = (sums / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + row[:, None] * dim + channels, result, real)
    if log_totals is not None:
        tl.store(log_totals + row, peak + tl.log2(total), token < num_tokens)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    splits: int,
    dim: tl.constexpr,
    block_s: tl.constexpr,
    block_d: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    split, channels = tl.arange(0, block_s), tl.arange(0, block_d)
    logs = tl.load(log_totals + row * splits + split, split < splits, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    at = (row * splits + split)[:, None] * dim + channels[None, :]
    values = tl.load(parts + at, (split < splits)[:, None] & (channels < dim)[None, :], 0.0)
    result = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * dim + channels, result.to(out.dtype.element_ty), channels < dim)


@cache
def _is_before_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0)


def attention(
    queries: torch.Tensor, kv: torch.Tensor, batch: AttentionBatch, form: Attention
) -> torch.Tensor:
    """See Kernels.attention."""
    num_tokens, num_heads, dim = queries.shape
    query_blocks = batch.query_blocks[batch.group]
    num_query_blocks, kv_heads = len(query_blocks), kv.shape[2]
    group = num_heads // kv_heads
    block_m = max(16, triton.next_power_of_2(batch.query_block_tokens * group))
    block_d = max(16, triton.next_power_of_2(dim))
    # Keys and values are staged in shared memory, which wide heads in fp32 would overflow.
    block_n = max(16, min(64, 16384 // (block_d * queries.dtype.itemsize)))
    if block_m > 16 and _is_before_hopper(kv.device):
        block_n = min(block_n, 32)  # any wider, registers spill there
    # A few decoding sequences cannot fill a GPU, so each one's keys are shared out.
    splits = 1
    if batch.query_block_tokens == 1:
        splits = max(1, min(_MAX_SPLITS, _ENOUGH_PROGRAMS // (num_query_blocks * kv_heads)))

    out = parts = torch.empty_like(queries)
    log_totals = None
    if splits > 1:
        parts = queries.new_empty((num_tokens, num_heads, splits, dim), dtype=torch.float32)
        log_totals = parts.new_empty(parts.shape[:-1])
    _attend[num_query_blocks, kv_heads, splits](
        *(parts, log_totals, queries, narrow_floats.as_bytes(kv), query_blocks, batch.pages),
        *(form.slopes, form.sinks, form.scale * _LOG2_E, form.window or 2**31 - 1),
        *(kv.stride(0), kv_heads, group, dim, (form.cap or 0) * _LOG2_E, form.sees_pictures),
        *(block_m, block_n, block_d),
        num_stages=3 if batch.query_block_tokens == 1 else 2,
    )
    if splits > 1:
        _merge_splits[(num_tokens * num_heads,)](
            out, parts, log_totals, splits, dim, _MAX_SPLITS, block_d
        )
    return out.flatten(1)
