"""The CPU back end: weights keep their stored precision, and all arithmetic is fp32."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from loraplex.kernels.cpu import attention, lora, matmul, program, rowwise
from loraplex.kernels.cpu.governor import ThreadGovernor
from loraplex.kernels.cpu.microkernels import WEIGHT_DTYPES
from loraplex.kernels.cpu.operands import Step, to_words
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

_NO_WINDOW = 1 << 40


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, threads: int) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._governor = ThreadGovernor(threads)
        self._spared = 0
        self._lock = threading.Lock()
        self._arena = Arena()

    @property
    def threads(self) -> int:
        return max(1, self._governor.threads - self._spared)

    @contextmanager
    def spare_cores(self, count: int) -> Iterator[None]:
        # A thread that loses its core with a task in hand holds up all the rest.
        self._spare(count)
        try:
            yield
        finally:
            self._spare(-count)

    def _spare(self, change: int) -> None:
        with self._lock:
            self._spared += change

    def storage_dtype(self, stored: torch.dtype) -> torch.dtype:
        return stored if stored in DTYPES else torch.float32

    def pack(self, weight: torch.Tensor) -> torch.Tensor:
        return _panels(weight).clone(memory_format=torch.contiguous_format)

    def pack_base(self, weight: torch.Tensor) -> torch.Tensor:
        return self._arena.copy(_panels(weight))

    def embed(self, packed: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
        return matmul.unpack_rows(packed, token_ids).float()

    def matmul(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        return self.project(x, linear, None, None)

    def project(
        self, x: torch.Tensor, linear: Linear, batch: LoraBatch | None, pool: Pool | None
    ) -> torch.Tensor:
        width, dtype = sum(linear.widths), WEIGHT_DTYPES.index(linear.weight.dtype)
        out = self._new(len(x), width)
        deltas = self._new(min(len(x), matmul.BLOCK_ROWS), width) if batch else None
        operation = matmul.Product(
            *(out, x, x.shape[1], width, linear.weight, dtype, linear.scales, linear.bias),
            *(deltas, linear.first_target, *_three(linear.widths)),
        )
        self._launch(operation, describe_step(len(x), None, batch, pool))
        return out

    def query_block_tokens(self, group_size: int, longest_run: int) -> int:
        return max(1, 48 // group_size)

    def segment_rows(self, largest_group: int) -> int:
        # Even one adapter's rows are cut up, so that every thread has some.
        return min(lora.MAX_SEGMENT_ROWS, max(6, -(-largest_group // self.threads)))

    def add_lora(
        self, y: torch.Tensor, x: torch.Tensor, linear: Linear, batch: LoraBatch, pool: Pool
    ) -> None:
        operation = lora.Deltas(y, x, x.shape[1], linear.first_target, *_three(linear.widths))
        self._launch(operation, describe_step(len(x), None, batch, pool))

    def rescale(
        self,
        out: torch.Tensor,
        source: torch.Tensor,
        widths: tuple[int, ...],
        first_target: int,
        batch: LoraBatch,
        pool: Pool,
    ) -> None:
        operation = lora.Rescale(out, source, out.shape[1], first_target, *_three(widths))
        self._launch(operation, describe_step(len(out), None, batch, pool))

    def add_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, norm: Norm
    ) -> torch.Tensor:
        out, width = self._new(*residual.shape), residual.shape[1]
        operation = rowwise.AddNorm(out, residual, update, width, norm.weight, norm.bias, norm.eps)
        self._launch(operation, Step(len(out)))
        return out

    def activate(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        linear, cubic, gated = activation
        out = self._new(len(x), x.shape[1] // (1 + gated))
        self._launch(rowwise.Activate(out, x, out.shape[1], gated, linear, cubic), Step(len(x)))
        return out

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
        heads = (qkv.shape[1] // dim - 2 * num_kv_heads, num_kv_heads, dim)
        queries = self._new(len(qkv), heads[0], dim)
        operation = rowwise.RotateAndStore(
            queries, qkv, rope, qk_norm, eps, kv, kv.stride(0), *heads
        )
        self._launch(operation, describe_step(len(qkv), batch, None, None))
        return queries

    def attention(
        self,
        queries: torch.Tensor,
        kv: torch.Tensor,
        batch: AttentionBatch,
        form: Attention,
    ) -> torch.Tensor:
        num_tokens, num_heads, dim = queries.shape
        out = self._new(num_tokens, num_heads * dim)
        operation = attention.Attend(
            *(out, queries, kv, kv.stride(0), num_heads, kv.shape[2], dim),
            *(form.scale, form.window or _NO_WINDOW, form.cap or 0, form.slopes),
        )
        self._launch(operation, describe_step(num_tokens, batch, None, None))
        return out

    def run(self, words: np.ndarray, step: Step) -> None:
        """Runs a program."""
        governor, threads = self._governor, self.threads
        allowed = governor.threads
        governor.record(threads, *program.run(words, np.array(to_words(step)), threads))
        if governor.threads != allowed:
            # Torch's own operations, as in the sampler, each end on a barrier.
            torch.set_num_threads(governor.threads)

    def _new(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape)

    def _launch(self, operation: Any, step: Step) -> None:
        self.run(np.array(program.encode(operation)), step)


def describe_step(
    num_rows: int, tokens: AttentionBatch | None, adapted: LoraBatch | None, pool: Pool | None
) -> Step:
    fields: dict[str, Any] = {}
    if tokens:
        fields |= {
            "slots": tokens.slots,
            "query_blocks": tokens.query_blocks,
            "pages": tokens.pages,
        }
        fields |= {"num_query_blocks": len(tokens.query_blocks)}
    if adapted and pool:
        fields |= {
            "rows": adapted.rows,
            "num_adapted": len(adapted.rows),
            "segments": adapted.segments,
        }
        fields |= {"num_segments": len(adapted.segments), "pool": pool.pages}
        fields |= {"tile_width": pool.tile_width}
    return Step(num_rows, **fields)


def _panels(weight: torch.Tensor) -> torch.Tensor:
    return matmul.pack(weight if weight.dtype in WEIGHT_DTYPES else weight.float())


def _three(widths: tuple[int, ...]) -> tuple[int, int, int]:
    padded = (*widths, 0, 0)
    return padded[0], padded[1], padded[2]
