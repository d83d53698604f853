"""RoPE, the KV write and paged attention, in a pool whose unused slots hold NaN."""

import pytest
import torch

from loraplex.kernels.layout import FP8
from loraplex.kernels.probe import TOLERANCE, AttentionProbe, relative_error
from loraplex.kernels.reference import ReferenceKernels

CASES = {
    "chunks beside decodes": AttentionProbe([(33, 1, 16), (20, 1, 1), (1, 1, 1)], 6, 2, 24),
    "no shared heads": AttentionProbe([(5, 17), (1, 1)], 2, 2, 64),
    "one KV head and an odd group": AttentionProbe([(30, 2), (1, 1)], 7, 1, 10, qk_norm=True),
    "more heads than a query block": AttentionProbe([(3, 2), (1, 1)], 71, 1, 16),
    "long, so decode splits": AttentionProbe([(150, 3), (150, 0), (1, 1)], 4, 1, 128),
    "window inside a page": AttentionProbe([(40, 9), (1, 1)], 4, 2, 16, window=5),
    "window over blocks": AttentionProbe([(200,), (110,), (1,)], 2, 1, 16, window=140),
    "window of one": AttentionProbe([(20,), (1,)], 2, 1, 16, window=1),
    "capped scores": AttentionProbe([(40, 9), (1, 1)], 4, 2, 16, cap=1.5),
    "ALiBi": AttentionProbe([(150, 9), (20, 0), (1, 1)], 3, 3, 16, alibi=True),
    "ALiBi on shared heads": AttentionProbe([(40, 9), (1, 1)], 6, 2, 16, window=30, alibi=True),
    "sinks": AttentionProbe([(150, 9), (1, 1)], 4, 2, 16, window=140, sinks=True),
    "pictures": AttentionProbe([(60, 31), (1, 1)], 4, 2, 16, window=20, pictures=[range(3, 30)]),
    "widest head": AttentionProbe([(40,), (1,)], 2, 1, 256, qk_norm=True),
}


@pytest.mark.parametrize("case", CASES)
def test_attention_equals_the_reference(kernels, case):
    actual = CASES[case].run(kernels, kernels.dtype)
    expected = CASES[case].run(ReferenceKernels(), kernels.dtype)
    assert relative_error(actual, expected) <= TOLERANCE[kernels.dtype]


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_a_narrow_cache_rounds_as_torch_does(kernels, dtype, monkeypatch):
    if kernels.dtype != torch.float32:
        pytest.skip("half-precision keys differ from the reference's before they are rounded")
    case, reference = CASES["chunks beside decodes"], ReferenceKernels()
    unrounded = case.run(reference, kernels.dtype)
    for own in (kernels, reference):
        monkeypatch.setattr(own, "kv_dtype", dtype)
    actual, expected = (case.run(own, kernels.dtype) for own in (kernels, reference))
    assert relative_error(actual, expected) <= TOLERANCE[kernels.dtype]
    assert relative_error(actual, unrounded) > 10 * TOLERANCE[kernels.dtype]
