"""The operations that know nothing of adapters or pages."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from loraplex.kernels.layout import DTYPES, GELU, SILU, Linear, Norm
from loraplex.kernels.probe import TOLERANCE, relative_error
from loraplex.loading.formats.int8 import Int8, W8a8
from tests.support.engines import make_kernels


def randn(kernels, *shape):
    return torch.randn(shape).to(kernels.device, kernels.dtype)


@pytest.mark.parametrize("shape", [(1, 7), (19, 72), (35, 1100)])
@pytest.mark.parametrize("with_update", [False, True])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_norm_adds_its_update_first(kernels, shape, with_update, layer_norm):
    residual, (weight, bias) = 1 + randn(kernels, *shape), torch.randn(2, shape[1])
    update = randn(kernels, *shape) if with_update else None
    total = (residual.double() + (update.double() if with_update else 0)).cpu()
    norm = Norm(weight.to(kernels.device), bias.to(kernels.device) if layer_norm else None, 0.01)
    if layer_norm:
        expected = functional.layer_norm(total, shape[1:], weight.double(), bias.double(), 0.01)
    else:
        expected = functional.rms_norm(total, shape[1:], weight.double(), 0.01)
    actual = kernels.add_norm(residual, update, norm)
    assert relative_error(actual, expected) <= TOLERANCE[kernels.dtype]
    assert relative_error(residual, total) <= TOLERANCE[kernels.dtype]


@pytest.mark.parametrize(("shape", "scale"), [((1, 7), 1), ((35, 1100), 1), ((2, 1100), 50)])
@pytest.mark.parametrize("activation", [SILU, GELU, GELU._replace(gated=False)], ids=str)
def test_activations_equal_torchs(kernels, shape, scale, activation):
    gate, up = scale * randn(kernels, *shape), randn(kernels, *shape)
    function = (
        functional.silu if activation == SILU else partial(functional.gelu, approximate="tanh")
    )
    expected = (function(gate.double()) * (up.double() if activation.gated else 1)).cpu()
    actual = kernels.activate(torch.cat([gate, up], 1) if activation.gated else gate, activation)
    assert relative_error(actual, expected) <= TOLERANCE[kernels.dtype]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (50, 37), (333, 130), (70, 2101), (250, 2048)], ids=str)
def test_cpu_matmul_keeps_stored_weights_and_ignores_neighbouring_rows(dtype, shape):
    kernels = make_kernels("cpu-float32")
    # Some are subnormal in fp16.
    weight = (torch.randn(shape) * 10 ** -torch.randint(7, shape).float()).to(dtype)
    bias, x = torch.randn(shape[0]) / 100, torch.randn(300, shape[1])
    linear = Linear(kernels.pack(weight), bias, shape[1], shape[:1], 0)
    whole = kernels.matmul(x, linear)
    assert linear.weight.dtype == dtype
    assert relative_error(whole, x.double() @ weight.double().T + bias) <= 2e-6
    for rows in range(1, 30):
        assert torch.equal(kernels.matmul(x[:rows], linear), whole[:rows])
    assert torch.equal(kernels.embed(linear.weight, torch.arange(shape[0])), weight.float())


@pytest.mark.parametrize("own", [Int8(), W8a8()], ids=["int8", "w8a8"])
def test_cpu_matmul_of_a_deep_int8_matrix_ignores_neighbouring_rows(own):
    kernels, x = make_kernels("cpu-float32"), torch.randn(140, 4201)
    matrix = own.from_dense(torch.randn(70, 4201), kernels.device)
    linear = own.pack([matrix], kernels)
    whole = kernels.matmul(x, linear)
    assert relative_error(whole, x.double() @ own.dequantize(matrix).double().T) <= 2e-4
    for rows in (1, 2, 3, 9, 32):
        assert torch.equal(kernels.matmul(x[:rows], linear), whole[:rows])


@pytest.mark.parametrize("depth", [1, 75, 30001])
def test_cpu_whole_number_products_neither_overflow_nor_hide_a_fault(depth):
    kernels, own = make_kernels("cpu-float32"), W8a8()
    matrix = own.from_dense(torch.cat([torch.ones(1, depth), torch.randn(20, depth)]), "cpu")
    x = torch.randn(13, depth) * torch.logspace(-20, 20, 13)[:, None]
    x[0], x[1], x[2, 0], x[3, -1] = 3, 0, torch.nan, torch.inf
    # Beside this outlier, 16 bits hold the other inputs exactly and 8 would lose them all.
    x[4], x[4, 0] = torch.randint(-100, 100, (depth,)), 32000
    actual, expected = kernels.matmul(x, own.pack([matrix], kernels)), x @ own.dequantize(matrix).T
    assert not actual[1].any()
    assert not actual[2:4].isfinite().any()
    for row in (0, *range(4, 13)):
        assert relative_error(actual[row], expected[row]) < (1e-4 if depth < 100 else 5e-3)


@pytest.mark.parametrize("rows", [1, 2, 11, 140])
def test_int8_matmul(kernels, rows):
    whole, scales = torch.randint(-127, 128, (333, 130), dtype=torch.int8), torch.rand(333) / 100
    x, bias = randn(kernels, rows, 130), randn(kernels, 333)
    packed = kernels.pack(whole.to(kernels.device))
    actual = kernels.matmul(x, Linear(packed, bias, 130, (333,), 0, scales.to(kernels.device)))
    expected = x.cpu().double() @ (whole * scales[:, None].double()).T + bias.cpu()
    assert packed.dtype == torch.int8
    assert relative_error(actual, expected) <= TOLERANCE[kernels.dtype]
