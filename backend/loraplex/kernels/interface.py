"""The operations that a decoder is made of. Activations are contiguous, one row for each token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.nn import functional

from loraplex.kernels.coding import decode, pack_codes, unpack_codes
from loraplex.kernels.layout import (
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


class Kernels(ABC):
    """One back end. Unless it says otherwise, base matrices are torch's and multiplied by torch."""

    name: str
    # Steps that between them launch every variant of every kernel, as the lengths of their runs.
    warm_up_steps: tuple[tuple[int, ...], ...] = ()
    joins_lora = False  # whether `project_for_next` may leave work over. The runner sets it

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of activations
        self.kv_dtype = dtype  # of the KV cache. Set it before any pool is made

    def spare_cores(self, count: int) -> AbstractContextManager[None]:
        """For another thread to enter while it computes beside the engine."""
        return nullcontext()

    def storage_dtype(self, stored: torch.dtype) -> torch.dtype:
        """The dtype in which this back end keeps a matrix that a file holds as `stored`."""
        return self.dtype

    def pack(self, weight: torch.Tensor) -> torch.Tensor:
        """A copy of an [out, in] matrix, where it is now, laid out for `matmul` and `embed`."""
        dtype = self.dtype if weight.is_floating_point() else weight.dtype
        return weight.to(dtype, copy=True, memory_format=torch.contiguous_format)

    def pack_base(self, weight: torch.Tensor) -> torch.Tensor:
        """As `pack`, for a matrix that stays on the device for as long as this back end lives."""
        return self.pack(weight.to(self.device))

    def pack_coded(self, codes: torch.Tensor, coding: Coding) -> tuple[torch.Tensor, Coding]:
        """As `pack_base`, from a byte for each weight. Its tensors are on the device already."""
        return pack_codes(codes, coding.code).contiguous(), coding

    def stack(self, linears: Sequence[Linear]) -> Experts:
        """They have one shape, and their targets follow each other."""
        return Experts(tuple(linears), None)

    def embed(self, packed: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
        """Those rows of a packed matrix."""
        return packed[token_ids]

    def matmul(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        """x @ weight.T * scales + bias"""
        if linear.parts:
            return torch.cat([self.matmul(x, part) for part in linear.parts], 1)
        weight = linear.weight if linear.scales is None else linear.weight * linear.scales[:, None]
        if coding := linear.coding:
            weight = decode(unpack_codes(weight, coding.code), coding, linear.in_features)
        return functional.linear(x, weight, linear.bias)

    def matmul_plain(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        """x @ matrix.T, for a small matrix that is not packed."""
        return x @ matrix.T

    def matmul_experts(
        self, x: torch.Tensor, experts: Experts, starts: torch.Tensor
    ) -> torch.Tensor:
        """`matmul` of rows [starts[e], starts[e + 1]) by expert e. This one reads the device."""
        parts = zip(x.split(starts.diff().tolist()), experts.linears, strict=True)
        return torch.cat([self.matmul(rows, linear) for rows, linear in parts if len(rows)])

    def project(
        self, x: torch.Tensor, linear: Linear, batch: LoraBatch | None, pool: Pool
    ) -> torch.Tensor:
        """`matmul` and then `add_lora`, which a back end may fuse."""
        y = self.matmul(x, linear)
        if batch:
            self.add_lora(y, x, linear, batch, pool)
        return y

    def project_for_next(
        self, x: torch.Tensor, linear: Linear, batch: LoraBatch | None, pool: Pool
    ) -> torch.Tensor:
        """As `project`, if the result only goes to `add_norm`, `activate` or `rotate_and_store`.

        A back end may return what is no tensor, and finish the work in there.
        """
        return self.project(x, linear, batch, pool)

    def finish(self, projected: torch.Tensor) -> torch.Tensor:
        """Makes a result of `project_for_next` fit for any use."""
        return projected

    @abstractmethod
    def query_block_tokens(self, group_size: int, longest_run: int) -> int:
        """Tokens in a query block, when `group_size` query heads share each KV head."""

    @abstractmethod
    def segment_rows(self, largest_group: int) -> int:
        """Rows in a LoRA segment, when no adapter has more than `largest_group` in the step."""

    @abstractmethod
    def add_lora(
        self, y: torch.Tensor, x: torch.Tensor, linear: Linear, batch: LoraBatch, pool: Pool
    ) -> None:
        """y[row, slice] += scale * ((x[row] @ A.T) @ B.T + bias), by each row's own adapter.

        Rows without an adapter, and slices that an adapter does not target, are left alone.
        """

    @abstractmethod
    def rescale(
        self,
        out: torch.Tensor,
        source: torch.Tensor,
        widths: tuple[int, ...],
        first_target: int,
        batch: LoraBatch,
        pool: Pool,
    ) -> None:
        """out[row, slice] = gain * source[row, slice] + shift, where the row's adapter has them.

        The rest is left alone. `source` has the shape of `out`, and may be it.
        """

    @abstractmethod
    def add_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, norm: Norm
    ) -> torch.Tensor:
        """Adds `update` to `residual` in place, and returns the sum's norm."""

    @abstractmethod
    def activate(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        """Half as wide as `x` if the activation is gated."""

    @abstractmethod
    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        rope: torch.Tensor,
        qk_norm: torch.Tensor | None,
        eps: float,
        kv: torch.Tensor,
        batch: AttentionBatch,
    ) -> torch.Tensor:
        """Applies RoPE, writes keys and values to their slots in `kv`, and returns the queries.

        qkv:     [tokens, (heads + 2 * kv heads) * head_dim]
        rope:    [tokens, head_dim] fp32, the cosines and then the sines
        qk_norm: [2, head_dim] fp32 weights of an RMS norm that each query and key head gets first
        returns  [tokens, heads, head_dim]
        """

    @abstractmethod
    def attention(
        self,
        queries: torch.Tensor,
        kv: torch.Tensor,
        batch: AttentionBatch,
        form: Attention,
    ) -> torch.Tensor:
        """softmax(scale * q @ K.T) @ V over each token's own sequence, up to itself.

        Returns [tokens, heads * head_dim].
        """
