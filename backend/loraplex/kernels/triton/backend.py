"""The GPU back end: cuBLAS through torch for the base matrices, and Triton-lang for the rest."""

import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Experts, Linear
from loraplex.kernels.triton import attention, lora, matmul, rowwise


class TritonKernels(Kernels):
    """Also runs on CPU tensors, slowly, if TRITON_INTERPRET=1 was set before the import."""

    name = "triton"
    warm_up_steps = ((1,), (130,), (1,) * 300)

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
