import functools
import os

import pytest
import torch

# Triton-lang reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("tests.support")

from loraplex.ranks.resources import settle_torch_math  # noqa: E402
from tests.support.baichuan import save_recorded  # noqa: E402
from tests.support.tiny import Zoo  # noqa: E402
from tests.support.vision import save_vision_model  # noqa: E402

settle_torch_math()  # for the judge, and for kernels tested with no engine

MARKERS = {
    "slow": "left out of `make test-fast`",
    "sweep": "a further case of a test that `make test` runs. `make test-sweep` runs these",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def recorded_baichuan(tmp_path_factory):
    return save_recorded(tmp_path_factory.mktemp("baichuan"))


@pytest.fixture(scope="session")
def vision_zoo(tmp_path_factory):
    return functools.cache(lambda name: save_vision_model(tmp_path_factory.mktemp(name), name))
