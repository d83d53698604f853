import pytest

from tests.support.engines import BACKENDS, make_kernels


@pytest.fixture(params=BACKENDS)
def kernels(request):
    return make_kernels(request.param)
