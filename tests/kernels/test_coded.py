"""Quantised weights, which the kernels widen as they multiply."""

from dataclasses import replace

import pytest
import torch

from loraplex.kernels.layout import DTYPES, FP8, Code
from loraplex.kernels.probe import TOLERANCE, relative_error
from loraplex.kernels.routing import route
from loraplex.layers.coded import Coded
from loraplex.loading.formats.coded import pack_coded
from loraplex.loading.formats.dense import Dense
from tests.support.engines import make_kernels

ROWS, COLUMNS = 37, 200
IN_ORDER = torch.arange(COLUMNS) // 32  # so the last group is short


def draw(code, groups=IN_ORDER, dtype=torch.float32, offsets=False, **fields):
    codes = torch.randint(
        16 if code == Code.NIBBLE else 256, (ROWS, len(groups)), dtype=torch.uint8
    )
    if code == Code.FP8:
        codes[codes.view(FP8).float().isnan()] = 1
    scales, own = (torch.randn(2, ROWS, int(groups.max()) + 1) / 50).to(dtype)
    return Coded(code, codes, scales, groups, own if offsets else None, **fields)


CASES = {
    "a table of values": lambda: draw(Code.NIBBLE, values=torch.randn(16)),
    "rounded to bf16": lambda: draw(Code.NIBBLE, values=torch.randn(16), rounding=torch.bfloat16),
    "zero points": lambda: draw(Code.NIBBLE, dtype=torch.half, offsets=True, scaled_offsets=True),
    "reordered": lambda: draw(Code.NIBBLE, IN_ORDER[torch.randperm(COLUMNS)][:99], offsets=True),
    "int8": lambda: draw(Code.INT8, 0 * IN_ORDER, torch.bfloat16, offsets=True),
    "fp8": lambda: draw(Code.FP8),
}


@pytest.mark.parametrize("case", CASES)
def test_a_product_equals_that_of_the_widened_matrix(kernels, case):
    matrix = CASES[case]()
    linear = pack_coded([matrix], kernels)
    for rows in (1, 2, 40) if kernels.name == "triton" else (1, 2, 3, 40, 150):
        x = torch.randn(rows, len(matrix.groups)).to(kernels.dtype)
        actual = kernels.matmul(x.to(kernels.device), linear)
        assert relative_error(actual, x.double() @ matrix.dense().double().T) <= TOLERANCE[x.dtype]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rounding", [None, *DTYPES[1:]], ids=str)
def test_the_cpu_widens_each_weight_exactly(dtype, rounding):
    kernels, matrix = make_kernels("cpu-float32"), draw(Code.NIBBLE, rounding=rounding)
    scales = (1 + matrix.scales).to(dtype)  # which keeps them above fp16's subnormal numbers
    matrix = replace(matrix, scales=scales, values=torch.linspace(-1, 1, 16))
    linear = pack_coded([matrix], kernels)
    assert linear.coding.scales.dtype == dtype
    for rows in (1, 2, COLUMNS):
        products = [kernels.matmul(x, linear) for x in torch.eye(COLUMNS).split(rows)]
        assert torch.equal(torch.cat(products), matrix.dense().T)


@pytest.mark.parametrize("is_coded", [False, True])
def test_each_row_meets_its_own_experts(kernels, is_coded):
    matrices = [draw(Code.NIBBLE, offsets=True) for _ in range(5)]
    linears = [
        pack_coded([own], kernels) if is_coded else Dense().pack([own.dense()], kernels)
        for own in matrices
    ]
    biases = torch.randn(5, ROWS).to(kernels.device, kernels.dtype)
    experts = kernels.stack([replace(x, bias=b) for x, b in zip(linears, biases, strict=True)])
    chosen = torch.tensor([[4, 0], [0, 2]] + [[0, 4]] * 20)  # two experts get no row
    x, routing = torch.randn(len(chosen), COLUMNS).to(kernels.dtype), route(chosen, 5, None)
    starts = routing.starts.to(kernels.device)
    actual = kernels.matmul_experts(x[routing.sources].to(kernels.device), experts, starts)
    pairs = zip(routing.sources, routing.experts, strict=True)
    expected = [matrices[e].dense() @ x[row].float() + biases[e].cpu() for row, e in pairs]
    assert torch.equal(chosen.flatten()[routing.order], routing.experts)
    assert relative_error(actual, torch.stack(expected)) <= TOLERANCE[kernels.dtype]
