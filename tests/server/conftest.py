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
