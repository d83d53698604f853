"""Notices the operations that make the host wait for a GPU, which no CUDA graph can hold."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READS = ("item", "is_nonzero", "_local_scalar_dense", "equal", "allclose")


class HostReads(TorchDispatchMode):
    first: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.first is None and (reads_values(func, args) or _changes_device(func, args, result)):
            self.first = str(func)
        return result


def reads_values(func: Any, args: Any) -> bool:
    """Whether Python can learn a tensor's values from the result, or from the result's shape."""
    if func.overloadpacket is torch.ops.aten.index:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    return func.overloadpacket.__name__ in _READS or any(tag in func.tags for tag in tags)


def _changes_device(func: Any, args: Any, result: Any) -> bool:
    if func.overloadpacket is torch.ops.aten.lift_fresh:  # as in torch.tensor(numbers)
        return not result.is_cpu
    is_copy = func.overloadpacket.__name__ in ("to", "_to_copy", "copy_")
    return (
        is_copy and len({x.device for x in tree_leaves((args, result)) if torch.is_tensor(x)}) > 1
    )
