import pytest


@pytest.fixture(scope="session")
def tiny(zoo):
    return zoo["llama"]


@pytest.fixture(params=["grpc", "http"])
def scheme(request):
    return request.param


@pytest.fixture
def client(server, scheme):
    with server.client(scheme) as client:
        yield client


@pytest.fixture(scope="session")
def operated(zoo, tmp_path_factory):
    from tests.support.operated import operate

    with operate(zoo["llama"], tmp_path_factory.mktemp("operated")) as server:
        yield server
