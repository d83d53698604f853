"""The check at start-up."""

import pytest

from loraplex import LoraplexError
from loraplex.kernels.probe import check_kernels
from tests.support.engines import make_kernels


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("add_lora", "LoRA"),
        ("attention", "attention"),
        ("rotate_and_store", "attention"),
        ("add_norm", "norm"),
        ("activate", "activation"),
        ("rescale", "LoRA"),
        ("matmul", "matmul"),
    ],
)
@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_wrong_kernel_is_named(method, name, factor):
    kernels = make_kernels("cpu-float32")
    right = getattr(kernels, method)

    def wrong(*args):
        result = right(*args)
        return (args[0] if result is None else result).mul_(factor)

    setattr(kernels, method, wrong)
    with pytest.raises(LoraplexError, match=f"{name} kernel disagrees with the reference"):
        check_kernels(kernels, 4, 2, 16)
