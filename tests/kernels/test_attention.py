"""RoPE, the KV write and paged attention, in a pool whose unused slots hold NaN."""

import pytest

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
    "widest head": AttentionProbe([(40,), (1,)], 2, 1, 256, qk_norm=True),
}


@pytest.mark.parametrize("case", CASES)
def test_attention_equals_the_reference(kernels, case):
    actual = CASES[case].run(kernels, kernels.dtype)
    expected = CASES[case].run(ReferenceKernels(), kernels.dtype)
    assert relative_error(actual, expected) <= TOLERANCE[kernels.dtype]
