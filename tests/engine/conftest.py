import pytest

from tests.support.engines import make_engine


@pytest.fixture(scope="session")
def tiny(zoo):
    return zoo["llama"]


@pytest.fixture(scope="module")
def engine(tiny):
    with make_engine(tiny) as engine:
        yield engine
