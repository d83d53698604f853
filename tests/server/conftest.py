import pytest

from tests.support.server import Server


@pytest.fixture(scope="session")
def tiny(zoo):
    return zoo["llama"]


@pytest.fixture(scope="session")
def server(tiny):
    with Server.serve(tiny, "--memory", "1MiB", "--max-batch-tokens", "32") as server:
        yield server


@pytest.fixture(params=["grpc", "http"])
def scheme(request):
    return request.param


@pytest.fixture
def client(server, scheme):
    with server.client(scheme) as client:
        yield client
