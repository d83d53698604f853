"""The operations that treat each token on its own: norm, activation, RoPE and the KV write."""

import torch
import triton
import triton.language as tl

from loraplex.kernels import layout
from loraplex.kernels.layout import Activation, AttentionBatch, Norm
from loraplex.kernels.triton import joined, narrow_floats

_PAGE_TOKENS = tl.constexpr(layout.PAGE_TOKENS)
_NO_SLOT = tl.constexpr(layout.NO_SLOT)


@triton.jit(do_not_specialize=joined.GENERAL)
def _add_norm(
    out: tl.tensor,
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: float,
    width: tl.constexpr,
    block: tl.constexpr,
    hidden: tl.tensor,
    owners: tl.tensor,
    segments: tl.tensor,
    pool: tl.tensor,
    first_target: int,
    max_blocks: int,
    depth: tl.constexpr,
    tile_width: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    at, inside = row * width + columns, columns < width
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        more = tl.load(update + at, inside, 0.0)
        more = joined.with_delta(
            more, row, 0, columns, inside, width, 1, hidden, owners, segments, pool,
            first_target, max_blocks, depth, tile_width, splits,
        )  # fmt: skip
        x += more.to(tl.float32)
        tl.store(residual + at, x.to(residual.dtype.element_ty), inside)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 0) / width, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 0) / width + eps) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0)
    tl.store(out + at, x.to(out.dtype.element_ty), inside)


def add_norm(residual: torch.Tensor, update: torch.Tensor | None, norm: Norm) -> torch.Tensor:
    """See Kernels.add_norm."""
    out, width = torch.empty_like(residual), residual.shape[1]
    added, lora = joined.operands(update)
    block = triton.next_power_of_2(width)
    _add_norm[(len(out),)](
        *(out, residual, added, norm.weight, norm.bias, norm.eps, width, block, *lora),
        num_warps=max(1, min(16, block // 256)),
    )
    return out


@triton.jit(do_not_specialize=joined.GENERAL)
def _activate(
    out: tl.tensor,
    x: tl.tensor,
    linear: tl.constexpr,
    cubic: tl.constexpr,
    gated: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    hidden: tl.tensor,
    owners: tl.tensor,
    segments: tl.tensor,
    pool: tl.tensor,
    first_target: int,
    max_blocks: int,
    depth: tl.constexpr,
    tile_width: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    source, inside = x + row * (1 + gated) * width + columns, columns < width
    gate = tl.load(source, inside, 0.0)
    gate = joined.with_delta(
        gate, row, 0, columns, inside, width, 1 + gated, hidden, owners, segments, pool,
        first_target, max_blocks, depth, tile_width, splits,
    )  # fmt: skip
    gate = gate.to(tl.float32)
    result = gate * tl.sigmoid(gate * (linear + cubic * gate * gate))
    if gated:
        up = tl.load(source + width, inside, 0.0)
        up = joined.with_delta(
            up, row, 1, columns, inside, width, 2, hidden, owners, segments, pool,
            first_target, max_blocks, depth, tile_width, splits,
        )  # fmt: skip
        result *= up.to(tl.float32)
    tl.store(out + row * width + columns, result.to(out.dtype.element_ty), inside)


def activate(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    """See Kernels.activate."""
    parts, block = 1 + activation.gated, 1024
    width = joined.width_of(x) // parts
    x, lora = joined.operands(x, (width,) * parts)
    out = x.new_empty((len(x), width))
    _activate[len(out), triton.cdiv(width, block)](out, x, *activation, width, block, *lora)
    return out


@triton.jit(do_not_specialize=joined.GENERAL, do_not_specialize_on_alignment=["slots"])
def _rotate_and_store(
    queries: tl.tensor,
    qkv: tl.tensor,
    rope: tl.tensor,
    qk_norm: tl.tensor,
    kv: tl.tensor,
    slots: tl.tensor,
    eps: float,
    page_stride: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    half: tl.constexpr,
    block_h: tl.constexpr,
    block_d: tl.constexpr,
    hidden: tl.tensor,
    owners: tl.tensor,
    segments: tl.tensor,
    pool: tl.tensor,
    first_target: int,
    max_blocks: int,
    depth: tl.constexpr,
    tile_width: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * block_h + tl.arange(0, block_h))[:, None]
    channels = tl.arange(0, block_d)[None, :]
    inside = (head < heads + 2 * kv_heads) & (channels < half)
    source = qkv + (row * (heads + 2 * kv_heads) + head) * 2 * half + channels
    raw_first, raw_second = tl.load(source, inside, 0.0), tl.load(source + half, inside, 0.0)
    part = (head >= heads).to(tl.int32) + (head >= heads + kv_heads).to(tl.int32)
    width = tl.where(part == 0, heads, kv_heads) * 2 * half
    columns = (head - tl.where(part == 0, 0, heads + (part - 1) * kv_heads)) * 2 * half + channels
    raw_first = joined.with_delta(
        raw_first, row, part, columns, inside, width, 3, hidden, owners, segments, pool,
        first_target, max_blocks, depth, tile_width, splits,
    )  # fmt: skip
    raw_second = joined.with_delta(
        raw_second, row, part, columns + half, inside, width, 3, hidden, owners, segments, pool,
        first_target, max_blocks, depth, tile_width, splits,
    )  # fmt: skip
    first, second = raw_first.to(tl.float32), raw_second.to(tl.float32)
    if qk_norm is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * half) + eps)[:, None]
        weight = qk_norm + tl.where(head < heads, 0, 2 * half) + channels
        first *= factor * tl.load(weight, inside, 0.0)
        second *= factor * tl.load(weight + half, inside, 0.0)
    angles = rope + row * 2 * half + channels
    cos, sin = tl.load(angles, channels < half, 0.0), tl.load(angles + half, channels < half, 0.0)
    is_value = head >= heads + kv_heads
    new_first = tl.where(is_value, raw_first, (first * cos - second * sin).to(raw_first.dtype))
    new_second = tl.where(is_value, raw_second, (second * cos + first * sin).to(raw_first.dtype))

    query = queries + (row * heads + head) * 2 * half + channels
    tl.store(query, new_first, inside & (head < heads))
    tl.store(query + half, new_second, inside & (head < heads))
    slot = tl.load(slots + row)
    page = kv + slot // _PAGE_TOKENS * page_stride
    stored = page + ((head - heads) * _PAGE_TOKENS + slot % _PAGE_TOKENS) * 2 * half + channels
    kept = inside & (head >= tl.where(slot == _NO_SLOT, heads + 2 * kv_heads, heads))
    if kv.dtype.element_ty == tl.uint8:
        new_first, new_second = narrow_floats.to_fp8(new_first), narrow_floats.to_fp8(new_second)
    elif kv.dtype.element_ty != qkv.dtype.element_ty:
        new_first = narrow_floats.round_to(new_first, kv.dtype.element_ty)
        new_second = narrow_floats.round_to(new_second, kv.dtype.element_ty)
    tl.store(stored, new_first, kept)
    tl.store(stored + half, new_second, kept)


def rotate_and_store(
    qkv: torch.Tensor,
    rope: torch.Tensor,
    qk_norm: torch.Tensor | None,
    eps: float,
    kv: torch.Tensor,
    batch: AttentionBatch,
) -> torch.Tensor:
    """See Kernels.rotate_and_store."""
    _, _, kv_heads, _, dim = kv.shape
    all_heads, block_h = joined.width_of(qkv) // dim, 16
    heads = all_heads - 2 * kv_heads
    qkv, lora = joined.operands(qkv, (heads * dim, kv_heads * dim, kv_heads * dim))
    queries = qkv.new_empty((len(qkv), heads, dim))
    _rotate_and_store[len(qkv), triton.cdiv(all_heads, block_h)](
        *(queries, qkv, rope, qk_norm, narrow_floats.as_bytes(kv), batch.slots[batch.group], eps),
        *(kv.stride(0), heads, kv_heads, dim // 2, block_h, triton.next_power_of_2(dim // 2)),
        *lora,
    )
    return queries
