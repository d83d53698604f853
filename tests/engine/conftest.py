import pytest

from tests.support.engines import make_engine
from tests.support.variants import Variants


@pytest.fixture(scope="session")
def tiny(zoo):
    return zoo["llama"]


@pytest.fixture(scope="module")
def engine(tiny):
    with make_engine(tiny) as engine:
        yield engine


@pytest.fixture(scope="session")
def variants(zoo, tmp_path_factory):
    return Variants(zoo, tmp_path_factory.mktemp("variants"))
