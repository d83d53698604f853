"""The GPU back end: cuBLAS through torch for the base matrices, and Triton-lang for the rest."""

from functools import cached_property
from typing import Any

import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Experts, Linear, LoraBatch, Pool
from loraplex.kernels.triton import attention, lora, matmul, rowwise
from loraplex.kernels.triton.joined import Unexpanded

# A step's expands are joined if it has no more rows than this, or than two for each segment.
_FEW_ROWS = 8


class TritonKernels(Kernels):
    """Also runs on CPU tensors, slowly, if TRITON_INTERPRET=1 was set before the import."""

    name = "triton"
    warm_up_steps = ((1,), (1,) * 16, (130,), (1,) * 300)

    add_lora = staticmethod(lora.add_lora)
    rescale = staticmethod(lora.rescale)
    add_norm = staticmethod(rowwise.add_norm)
    activate = staticmethod(rowwise.activate)
    rotate_and_store = staticmethod(rowwise.rotate_and_store)
    attention = staticmethod(attention.attention)
    stack = staticmethod(matmul.stack)

    def matmul(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        is_dense = linear.scales is None and linear.coding is None
        return super().matmul(x, linear) if is_dense else matmul.matmul(x, linear)

    def project(
        self, x: torch.Tensor, linear: Linear, batch: LoraBatch | None, pool: Pool
    ) -> torch.Tensor:
        if batch is None:
            return self.matmul(x, linear)
        y = self._beside(x, shrunk := lora.Shrunk.room(x, linear, batch, pool))
        shrunk.expand(y)
        return y

    def project_for_next(
        self, x: torch.Tensor, linear: Linear, batch: LoraBatch | None, pool: Pool
    ) -> Any:
        if not (self.joins_lora and batch and len(x) <= max(_FEW_ROWS, 2 * len(batch.segments))):
            return self.project(x, linear, batch, pool)
        # Every column's program sums the splits, so there are few.
        shrunk = lora.Shrunk.room(x, linear, batch, pool, most_splits=2)
        return Unexpanded(self._beside(x, shrunk), shrunk)

    def finish(self, projected: Any) -> torch.Tensor:
        if not isinstance(projected, Unexpanded):
            return projected
        projected.shrunk.expand(projected.base)
        return projected.base

    def _beside(self, x: torch.Tensor, shrunk: lora.Shrunk) -> torch.Tensor:
        """The base product and the shrink. In a graph they are two branches, at no cost."""
        if not (self.joins_lora and x.is_cuda and torch.cuda.is_current_stream_capturing()):
            shrunk.shrink(x)
            return self.matmul(x, shrunk.linear)
        self._branch.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(self._branch):
            shrunk.shrink(x)
        y = self.matmul(x, shrunk.linear)
        main.wait_stream(self._branch)
        return y

    @cached_property
    def _branch(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device, priority=-1)

    def matmul_experts(
        self, x: torch.Tensor, experts: Experts, starts: torch.Tensor
    ) -> torch.Tensor:
        if experts.table is None:
            return super().matmul_experts(x, experts, starts)
        return matmul.matmul_experts(x, experts, starts)

    # Two sizes of each and no more, because every size is compiled apart.

    def query_block_tokens(self, group_size: int, longest_run: int) -> int:
        return 1 if longest_run == 1 else max(1, 64 // group_size)

    def segment_rows(self, largest_group: int) -> int:
        return 16 if largest_group <= 128 else 64
