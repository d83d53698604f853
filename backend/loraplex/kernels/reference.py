"""Every operation in plain torch, in fp32, written to be obviously right rather than fast."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from loraplex.kernels import layout
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import (
    FP8,
    FP8_MAX,
    PAGE_TOKENS,
    Activation,
    Attention,
    AttentionBatch,
    Linear,
    LoraBatch,
    Norm,
    Pool,
)


class ReferenceKernels(Kernels):
    """Runs on the CPU only, where an adapter's table can be read at its address."""

    name = "reference"

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)

    def query_block_tokens(self, group_size: int, longest_run: int) -> int:
        return longest_run

    def segment_rows(self, largest_group: int) -> int:
        return largest_group

    def add_lora(
        self, y: torch.Tensor, x: torch.Tensor, linear: Linear, batch: LoraBatch, pool: Pool
    ) -> None:
        depth = x.shape[1]
        for rows, table, header, columns in _slices(linear.widths, linear.first_target, batch):
            for index in range(table[header + layout.NUM_BLOCKS]):
                block = (
                    table[header + layout.FIRST_BLOCK] + index * table[header + layout.BLOCK_SIZE]
                )
                form = table[block + layout.RANK], layout.DTYPES[table[block + layout.DTYPE]]
                b_tiles = block + layout.TILES + -(-depth // pool.tile_width)
                delta = _read_matrix(pool, table, b_tiles, *form, columns.stop - columns.start)
                if not table[block + layout.CONSTANT]:
                    a = _read_matrix(pool, table, block + layout.TILES, *form, depth)
                    delta = (x[rows] @ a.T) @ delta
                y[rows, columns] += float(np.int32(table[block + layout.SCALE]).view("f")) * delta

    def rescale(
        self,
        out: torch.Tensor,
        source: torch.Tensor,
        widths: tuple[int, ...],
        first_target: int,
        batch: LoraBatch,
        pool: Pool,
    ) -> None:
        for rows, table, header, columns in _slices(widths, first_target, batch):
            if entry := table[header + layout.AFFINE]:
                width = columns.stop - columns.start
                gain, shift = _read_matrix(pool, table, entry, 2, torch.float32, width)
                out[rows, columns] = gain * source[rows, columns] + shift

    def add_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, norm: Norm
    ) -> torch.Tensor:
        if update is not None:
            residual += update
        if norm.bias is None:
            return _rms_norm(residual, norm.weight, norm.eps)
        return _rms_norm(residual - residual.mean(1, True), norm.weight, norm.eps) + norm.bias

    def activate(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        gate, up = x.chunk(2, dim=1) if activation.gated else (x, torch.ones(()))
        return gate * torch.sigmoid(gate * (activation.linear + activation.cubic * gate**2)) * up

    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        rope: torch.Tensor,
        qk_norm: torch.Tensor | None,
        eps: float,
        kv: torch.Tensor,
        batch: AttentionBatch,
    ) -> torch.Tensor:
        _, _, num_kv_heads, _, head_dim = kv.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        q, k, v = heads.tensor_split([-2 * num_kv_heads, -num_kv_heads], dim=1)
        if qk_norm is not None:
            q, k = _rms_norm(q, qk_norm[0], eps), _rms_norm(k, qk_norm[1], eps)
        cos, sin = rope[:, None].chunk(2, dim=-1)
        slots, both = batch.slots[batch.group], torch.stack([_rotate(k, cos, sin), v], 1)
        if kv.dtype == FP8:
            both = both.clamp(-FP8_MAX, FP8_MAX)
        kv[slots // PAGE_TOKENS, :, :, slots % PAGE_TOKENS] = both.to(kv.dtype)
        return _rotate(q, cos, sin)

    def attention(
        self,
        queries: torch.Tensor,
        kv: torch.Tensor,
        batch: AttentionBatch,
        form: Attention,
    ) -> torch.Tensor:
        out = torch.empty_like(queries)
        group_size = queries.shape[1] // kv.shape[2]
        for row, length, start, first_page, picture_end in batch.query_blocks[batch.group].tolist():
            picture_end *= form.sees_pictures
            end = max(start + length, picture_end)
            seen = torch.arange(max(0, start + 1 - (form.window or end)), end)
            stored = kv[batch.pages[first_page + seen // PAGE_TOKENS], :, :, seen % PAGE_TOKENS]
            k, v = stored.float().repeat_interleave(group_size, 2).unbind(1)
            scores = form.scale * torch.einsum("qhd,khd->hqk", queries[row : row + length], k)
            if form.cap:
                scores = form.cap * torch.tanh(scores / form.cap)
            distance = torch.arange(start, start + length)[:, None] - seen
            if form.slopes is not None:
                scores -= form.slopes[:, None, None] * distance
            hidden = ((distance < 0) & (seen >= picture_end)) | (distance >= (form.window or end))
            scores = scores.masked_fill(hidden, -torch.inf)
            if form.sinks is not None:
                scores = torch.cat([scores, form.sinks[:, None, None].expand(-1, length, 1)], -1)
            weights = scores.softmax(-1)[:, :, : len(seen)]
            out[row : row + length] = torch.einsum("hqk,khd->qhd", weights, v)
        return out.flatten(1)


def _slices(
    widths: tuple[int, ...], first_target: int, batch: LoraBatch
) -> Iterator[tuple[torch.Tensor, Any, int, slice]]:
    """For each segment and slice: the rows, their table, the target's header, and the columns."""
    for start, length, address, expert in batch.segments.tolist():
        table = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
        for part in range(len(widths)):
            header = (first_target + expert * len(widths) + part) * layout.HEADER_SIZE
            columns = slice(sum(widths[:part]), sum(widths[: part + 1]))
            yield batch.rows[start : start + length], table, header, columns


def _read_matrix(
    pool: Pool, table: Any, entry: int, rank: int, dtype: torch.dtype, width: int
) -> torch.Tensor:
    """Joins the tiles listed from `entry` into [rank, width]."""
    tiles = []
    for column in range(0, width, pool.tile_width):
        columns = min(pool.tile_width, width - column)
        stride = -(-columns // layout.ROW_ALIGN) * layout.ROW_ALIGN
        page, offset = divmod(table[entry], pool.page.num_bytes)
        data = pool.pages[page, offset : offset + rank * stride * dtype.itemsize]
        tiles.append(data.view(dtype).view(rank, stride)[:, :columns])
        entry += 1
    return torch.cat(tiles, dim=1).float()


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
