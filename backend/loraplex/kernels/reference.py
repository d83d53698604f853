"""Every operation in plain torch, in fp32, written to be obviously right rather than fast."""

import ctypes

import numpy as np
import torch
from torch.nn import functional

from loraplex.kernels import layout
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import PAGE_TOKENS, AttentionBatch, Linear, LoraBatch, Pool


class ReferenceKernels(Kernels):
    """Runs on the CPU only, where an adapter's table can be read at its address."""

    name = "reference"

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)

    def tile_tokens(self, group_size: int, longest_run: int) -> int:
        return longest_run

    def chunk_rows(self, largest_group: int) -> int:
        return largest_group

    def add_lora(
        self, y: torch.Tensor, x: torch.Tensor, linear: Linear, batch: LoraBatch, pool: Pool
    ) -> None:
        for start, length, address in batch.chunks.tolist():
            rows = batch.rows[start : start + length]
            table = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
            for target, out in enumerate(y.split(list(linear.widths), 1), linear.first_target):
                header = target * layout.HEADER_SIZE
                block = table[header + layout.FIRST_BLOCK]
                for _ in range(table[header + layout.NUM_BLOCKS]):
                    a, b_tiles = _read_matrix(pool, table, block, block + layout.TILES, x.shape[1])
                    b, end = _read_matrix(pool, table, block, b_tiles, out.shape[1])
                    scale = float(np.int32(table[block + layout.SCALE]).view(np.float32))
                    out[rows] += scale * (x[rows] @ a.T) @ b
                    block = end

    def add_rms_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        if update is not None:
            residual += update
        return _rms_norm(residual, weight, eps)

    def silu_mul(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return functional.silu(gate) * up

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
        pages, offsets = batch.slots // PAGE_TOKENS, batch.slots % PAGE_TOKENS
        kv[pages, 0, :, offsets] = _rotate(k, cos, sin)
        kv[pages, 1, :, offsets] = v
        return _rotate(q, cos, sin)

    def attention(
        self,
        queries: torch.Tensor,
        kv: torch.Tensor,
        batch: AttentionBatch,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        out = torch.empty_like(queries)
        group_size = queries.shape[1] // kv.shape[2]
        for row, length, start, first_page in batch.tiles.tolist():
            seen = torch.arange(start + length)
            pages = batch.pages[first_page + seen // PAGE_TOKENS]
            k, v = kv[pages, :, :, seen % PAGE_TOKENS].repeat_interleave(group_size, 2).unbind(1)
            scores = scale * torch.einsum("qhd,khd->hqk", queries[row : row + length], k)
            distance = seen[start:, None] - seen
            hidden = (distance < 0) | (distance >= (window or len(seen)))
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[row : row + length] = torch.einsum("hqk,khd->qhd", weights, v)
        return out.flatten(1)


def _read_matrix(
    pool: Pool, table: "ctypes._Pointer[ctypes.c_int64]", block: int, entry: int, width: int
) -> tuple[torch.Tensor, int]:
    """Joins the tiles listed from `entry` into [rank, width], and returns the entry after them."""
    rank, dtype = table[block + layout.RANK], layout.DTYPES[table[block + layout.DTYPE]]
    tiles = []
    for column in range(0, width, pool.tile_width):
        columns = min(pool.tile_width, width - column)
        stride = -(-columns // layout.ROW_ALIGN) * layout.ROW_ALIGN
        page, offset = divmod(table[entry], pool.page.num_bytes)
        data = pool.pages[page, offset : offset + rank * stride * dtype.itemsize]
        tiles.append(data.view(dtype).view(rank, stride)[:, :columns])
        entry += 1
    return torch.cat(tiles, dim=1).float(), entry


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
