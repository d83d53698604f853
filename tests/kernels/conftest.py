import pytest
import torch

from tests.support.engines import BACKENDS, make_kernels


@pytest.fixture(params=BACKENDS)
def kernels(request):
    torch.manual_seed(0)
    return make_kernels(request.param)
