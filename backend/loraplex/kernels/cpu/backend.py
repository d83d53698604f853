"""The CPU back end: weights keep their stored precision, and all arithmetic is fp32."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from loraplex.kernels.cpu import attention, decoding, elementwise, lora, matmul, program, rowwise
from loraplex.kernels.cpu.governor import ThreadGovernor
from loraplex.kernels.cpu.microkernels import PAIRS, WEIGHT_DTYPES
from loraplex.kernels.cpu.operands import Step, to_words
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import (
    DTYPES,
    Activation,
    Attention,
    AttentionBatch,
    Coding,
    Experts,
    Linear,
    LoraBatch,
    Norm,
    Pool,
)
from loraplex.kernels.memory import Arena

_NO_WINDOW = 1 << 40
# Places in an expert's program: SetRows' count, and the Product's and the Codes' rows.
_COUNT, _OUT, _INPUTS = 2, 5, [6, 5 + program.PRODUCT_SIZE]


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

    def pack_coded(self, codes: torch.Tensor, coding: Coding) -> tuple[torch.Tensor, Coding]:
        scales, offsets = (
            None if x is None else self._arena.copy(decoding.pack_scales(x))
            for x in (coding.scales, coding.offsets)
        )
        assert scales is not None
        words = self._arena.copy(decoding.pack_words(codes, coding))
        return words, replace(coding, scales=scales, offsets=offsets)

    def stack(self, linears: Sequence[Linear]) -> Experts:
        """The table is a program for each expert, which lacks only its rows."""
        is_reordered = any(own.coding and own.coding.order is not None for own in linears)
        if is_reordered or any(own.parts or own.weight.dtype == PAIRS for own in linears):
            return super().stack(linears)
        products = (program.encode(*_product(None, None, None, None, own)) for own in linears)
        table = [program.encode(program.SetRows(0)) + words for words in products]
        return Experts(tuple(linears), torch.tensor(table))

    def embed(self, packed: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
        return matmul.unpack_rows(packed, token_ids).float()

    def matmul(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        return self.project(x, linear, None, None)

    def matmul_plain(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        # Torch's rounding of a row would depend on how many rows there are.
        return self.matmul(x, Linear(self.pack(matrix), None, x.shape[1], (len(matrix),), 0))

    def project(
        self, x: torch.Tensor, linear: Linear, batch: LoraBatch | None, pool: Pool | None
    ) -> torch.Tensor:
        if linear.parts:
            results = [self.project(x, part, batch, pool) for part in linear.parts]
            widths = tuple(sum(part.widths) for part in linear.parts)
            return self.map_rows(elementwise.joining(widths), *results)[0]
        ordered, width = x, sum(linear.widths)
        if linear.coding and linear.coding.order is not None:
            (ordered,) = self.map_rows(elementwise.gathering(linear.coding.order), x)
        out = self._new(len(x), width)
        deltas = self._new(min(len(x), matmul.BLOCK_ROWS), width) if batch else None
        product, codes = _product(out, x, ordered, deltas, linear)
        if not linear.coding and (staged := matmul.staged_width(x.shape[1], linear.weight.dtype)):
            product = product._replace(staged=self._new(len(x), staged))
        self._launch(product, describe_step(len(x), None, batch, pool), codes)
        return out

    def matmul_experts(
        self, x: torch.Tensor, experts: Experts, starts: torch.Tensor
    ) -> torch.Tensor:
        if experts.table is None:
            return super().matmul_experts(x, experts, starts)
        out, counts = self._new(len(x), sum(experts.linears[0].widths)), np.diff(starts.numpy())
        words, firsts = experts.table.numpy()[counts > 0], starts.numpy()[:-1][counts > 0]
        words[:, _COUNT] = counts[counts > 0]
        words[:, _OUT] = out.data_ptr() + firsts * 4 * out.shape[1]
        words[:, _INPUTS] = (x.data_ptr() + firsts * 4 * x.shape[1])[:, None]
        self.run(words.ravel(), Step(len(x)))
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
            queries, qkv, rope, qk_norm, eps, *_cache(kv, batch), *heads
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
            *(out, queries, *_cache(kv, batch), num_heads, kv.shape[2], dim),
            *(form.scale, form.window or _NO_WINDOW, form.cap or 0, form.slopes),
            *(form.sinks, form.sees_pictures),
        )
        self._launch(operation, describe_step(num_tokens, batch, None, None))
        return out

    def map_rows(self, own: elementwise.RowProgram, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """Returns the program's outputs. Every input is [rows, width]."""
        outputs = [self._new(len(inputs[0]), width) for width in own.widths]
        room = self._new(elementwise.MAX_TASKS, own.num_temporaries)
        slots = [(own.constants.data_ptr(), 0, 0), (room.data_ptr(), 0, 4 * own.num_temporaries)]
        slots += [(rows.data_ptr(), 4 * rows.stride(0), 0) for rows in (*inputs, *outputs)]
        table = torch.tensor(slots)
        self._keep(own, table)
        operation = elementwise.Elementwise(own.instructions, len(own.instructions), table)
        self._launch(operation, Step(len(inputs[0])))
        return outputs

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

    def _keep(self, *operands: object) -> None:
        """Holds what an operation points to, if the operation is to be run later."""

    def _launch(self, operation: Any, step: Step, *more: Any) -> None:
        self.run(np.array(program.encode(operation, *more)), step)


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
        fields |= {"num_query_blocks": tokens.query_blocks.shape[1]}
    if adapted and pool:
        fields |= {
            "rows": adapted.rows,
            "num_adapted": len(adapted.rows),
            "segments": adapted.segments,
        }
        fields |= {"num_segments": len(adapted.segments), "pool": pool.pages}
        fields |= {"tile_width": pool.tile_width}
    return Step(num_rows, **fields)


def _product(
    out: Any, x: Any, ordered: Any, deltas: Any, linear: Linear
) -> tuple[matmul.Product, decoding.Codes]:
    dtype = 0 if linear.coding else WEIGHT_DTYPES.index(linear.weight.dtype)
    product = matmul.Product(
        *(out, x, linear.in_features, sum(linear.widths), linear.weight, dtype, linear.scales),
        *(None, linear.bias, deltas, linear.first_target, *_three(linear.widths)),
    )
    return product, decoding.describe(ordered, linear.weight, linear.coding)


def _cache(kv: torch.Tensor, batch: AttentionBatch) -> tuple[torch.Tensor, int, int, int]:
    return kv, kv.itemsize, kv.stride(0) * kv.itemsize, batch.group


def _panels(weight: torch.Tensor) -> torch.Tensor:
    return matmul.pack(weight if weight.dtype in WEIGHT_DTYPES else weight.float())


def _three(widths: tuple[int, ...]) -> tuple[int, int, int]:
    padded = (*widths, 0, 0)
    return padded[0], padded[1], padded[2]
