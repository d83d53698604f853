"""The operations that a decoder is made of. Activations are contiguous, one row for each token."""

from abc import ABC, abstractmethod

import torch
from torch.nn import functional

from loraplex.kernels.layout import AttentionBatch, Linear, LoraBatch, Pool


class Kernels(ABC):
    """One back end. Unless it says otherwise, base matrices are torch's and multiplied by torch."""

    name: str
    # Steps that between them launch every variant of every kernel, as the lengths of their runs.
    warm_up_steps: tuple[tuple[int, ...], ...] = ()

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of activations and the KV cache

    def storage_dtype(self, stored: torch.dtype) -> torch.dtype:
        """The dtype in which this back end keeps a matrix that a file holds as `stored`."""
        return self.dtype

    def pack(self, weight: torch.Tensor) -> torch.Tensor:
        """An [out, in] matrix on the device, in the layout that `matmul` and `embed` read."""
        return weight.to(self.device, self.dtype)

    def embed(self, packed: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
        """Those rows of a packed matrix."""
        return packed[token_ids]

    def matmul(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        """x @ weight.T + bias"""
        return functional.linear(x, linear.weight, linear.bias)

    @abstractmethod
    def tile_tokens(self, group_size: int, longest_run: int) -> int:
        """Tokens in an attention tile, when `group_size` query heads share each KV head."""

    @abstractmethod
    def chunk_rows(self, largest_group: int) -> int:
        """Rows in a LoRA chunk, when no adapter has more than `largest_group` in the step."""

    @abstractmethod
    def add_lora(
        self, y: torch.Tensor, x: torch.Tensor, linear: Linear, batch: LoraBatch, pool: Pool
    ) -> None:
        """y[row, slice] += scale * (x[row] @ A.T) @ B.T, by each row's own adapter.

        Rows without an adapter, and slices that an adapter does not target, are left alone.
        """

    @abstractmethod
    def add_rms_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        """Adds `update` to `residual` in place, and returns residual / rms(residual) * weight."""

    @abstractmethod
    def silu_mul(self, gate_up: torch.Tensor) -> torch.Tensor:
        """silu(gate) * up, where each row is its gate and then its up."""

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
        qk_norm: [2, head_dim] weights of an RMS norm that each query and key head gets first
        returns  [tokens, heads, head_dim]
        """

    @abstractmethod
    def attention(
        self,
        queries: torch.Tensor,
        kv: torch.Tensor,
        batch: AttentionBatch,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        """softmax(scale * q @ K.T) @ V over each token's own sequence, up to itself.

        With a `window`, a token sees that many positions, its own included.
        Returns [tokens, heads * head_dim].
        """
