"""The CPU back end: weights keep their stored precision, and all arithmetic is fp32."""

import numpy as np
import torch

from loraplex.kernels.cpu import attention, lora, matmul, rowwise
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import DTYPES, AttentionBatch, Linear, LoraBatch, Pool
from loraplex.kernels.memory import Arena

_ABSENT = np.empty((0, 0), np.float32)
_NO_WINDOW = 1 << 40


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, threads: int) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.threads = threads
        self._arena = Arena()

    def storage_dtype(self, stored: torch.dtype) -> torch.dtype:
        return stored if stored in DTYPES else torch.float32

    def pack(self, weight: torch.Tensor) -> torch.Tensor:
        return self._arena.copy(matmul.pack(weight.to(self.storage_dtype(weight.dtype))))

    def embed(self, packed: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
        return packed[token_ids // matmul.PANEL, :, token_ids % matmul.PANEL].float()

    def matmul(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        out = np.empty((len(x), sum(linear.widths)), np.float32)
        dtype, address = linear.weight.dtype, linear.weight.data_ptr()
        matmul.matmul(self.threads, out, x.numpy(), address, DTYPES.index(dtype), dtype.itemsize)
        if linear.bias is not None:
            out += linear.bias.numpy()
        return torch.from_numpy(out)

    def tile_tokens(self, group_size: int, longest_run: int) -> int:
        return max(1, 48 // group_size)

    def chunk_rows(self, largest_group: int) -> int:
        # Even one adapter's rows are cut up, so that every thread has some.
        return min(lora.MAX_CHUNK_ROWS, max(6, -(-largest_group // self.threads)))

    def add_lora(
        self, y: torch.Tensor, x: torch.Tensor, linear: Linear, batch: LoraBatch, pool: Pool
    ) -> None:
        lora.add_lora(
            self.threads,
            y.numpy(),
            x.numpy(),
            np.array(linear.widths),
            linear.first_target,
            batch.rows.numpy(),
            batch.chunks.numpy(),
            pool.pages.data_ptr(),
            pool.tile_width,
        )

    def add_rms_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        out = np.empty(residual.shape, np.float32)
        extra = _ABSENT if update is None else update.numpy()
        rowwise.add_rms_norm(self.threads, out, residual.numpy(), extra, weight.numpy(), eps)
        return torch.from_numpy(out)

    def silu_mul(self, gate_up: torch.Tensor) -> torch.Tensor:
        out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
        rowwise.silu_mul(self.threads, out, gate_up.numpy())
        return torch.from_numpy(out)

    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        rope: torch.Tensor,
        qk_norm: torch.Tensor | None,
        eps: float,
        kv: torch.Tensor,
        batch: AttentionBatch,
    ) -> torch.Tensor:
        _, _, num_kv_heads, _, dim = kv.shape
        queries = np.empty((len(qkv), qkv.shape[1] // dim - 2 * num_kv_heads, dim), np.float32)
        rowwise.rotate_and_store(
            self.threads,
            queries,
            qkv.numpy(),
            rope.numpy(),
            _ABSENT if qk_norm is None else qk_norm.numpy(),
            eps,
            kv.numpy(),
            batch.slots.numpy(),
        )
        return torch.from_numpy(queries)

    def attention(
        self,
        queries: torch.Tensor,
        kv: torch.Tensor,
        batch: AttentionBatch,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        num_tokens, num_heads, dim = queries.shape
        out = np.empty((num_tokens, num_heads * dim), np.float32)
        attention.attention(
            self.threads,
            out,
            queries.numpy(),
            kv.numpy(),
            batch.tiles.numpy(),
            batch.pages.numpy(),
            scale,
            window or _NO_WINDOW,
        )
        return torch.from_numpy(out)
