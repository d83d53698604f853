"""The CPU back end: weights keep their stored precision, and all arithmetic is fp32."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from loraplex.kernels.cpu import attention, lora, matmul, rowwise
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import (
    DTYPES,
    Activation,
    Attention,
    AttentionBatch,
    Linear,
    LoraBatch,
    Norm,
    Pool,
)
from loraplex.kernels.memory import Arena

_ABSENT, _NO_BIAS = np.empty((0, 0), np.float32), np.empty(0, np.float32)
_NO_WINDOW = 1 << 40


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, threads: int) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.threads = self._all_threads = threads
        self._spared = 0
        self._lock = threading.Lock()
        self._arena = Arena()

    @contextmanager
    def spare_cores(self, count: int) -> Iterator[None]:
        # Every kernel ends on a barrier, so one thread without a core would hold up all the rest.
        self._spare(count)
        try:
            yield
        finally:
            self._spare(-count)

    def _spare(self, change: int) -> None:
        with self._lock:
            self._spared += change
            self.threads = max(1, self._all_threads - self._spared)

    def storage_dtype(self, stored: torch.dtype) -> torch.dtype:
        return stored if stored in DTYPES else torch.float32

    def pack(self, weight: torch.Tensor) -> torch.Tensor:
        return matmul.pack(weight.to(self.storage_dtype(weight.dtype))).contiguous()

    def pack_base(self, weight: torch.Tensor) -> torch.Tensor:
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
        tables = _tables(linear.widths, linear.first_target, batch, pool)
        lora.add_lora(self.threads, y.numpy(), x.numpy(), *tables)

    def rescale(
        self,
        out: torch.Tensor,
        source: torch.Tensor,
        widths: tuple[int, ...],
        first_target: int,
        batch: LoraBatch,
        pool: Pool,
    ) -> None:
        tables = _tables(widths, first_target, batch, pool)
        lora.rescale(self.threads, out.numpy(), source.numpy(), *tables)

    def add_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, norm: Norm
    ) -> torch.Tensor:
        out = np.empty(residual.shape, np.float32)
        extra = _ABSENT if update is None else update.numpy()
        weight, bias = norm.weight.numpy(), _NO_BIAS if norm.bias is None else norm.bias.numpy()
        rowwise.add_norm(self.threads, out, residual.numpy(), extra, weight, bias, norm.eps)
        return torch.from_numpy(out)

    def activate(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        out = np.empty((x.shape[0], x.shape[1] // (1 + activation.gated)), np.float32)
        rowwise.activate(self.threads, out, x.numpy(), activation.linear, activation.cubic)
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
        form: Attention,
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
            float(form.scale),
            form.window or _NO_WINDOW,
            float(form.cap or 0),
            _NO_BIAS if form.slopes is None else form.slopes.numpy(),
        )
        return torch.from_numpy(out)


def _tables(
    widths: tuple[int, ...], first_target: int, batch: LoraBatch, pool: Pool
) -> tuple[object, ...]:
    rows, chunks = batch.rows.numpy(), batch.chunks.numpy()
    return (np.array(widths), first_target, rows, chunks, pool.pages.data_ptr(), pool.tile_width)
