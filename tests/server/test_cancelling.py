"""Cancelling by id, and how the client uses it to spare the stream."""

import asyncio
import json
import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc as grpcclient
from tritonclient.grpc import service_pb2_grpc

from loraplex_client import NotFoundError, grpc_calls
from tests.support.server import wait_for

LONG = {"max_tokens": 300, "n": 128, "ignore_eos": True}


def test_an_id_ends_only_its_own_request_on_a_shared_stream(server):
    prompt = grpcclient.InferInput("input_ids", [1, 1], "INT32")
    prompt.set_data_from_numpy(np.array([[5]], np.int32))
    inbox = queue.SimpleQueue()

    def send(request_id, parameters):
        triton.async_stream_infer(
            "loraplex", [prompt], request_id=request_id, parameters=parameters
        )

    def take():
        result, error = inbox.get(timeout=60)
        return str(error) if error else result.as_numpy("text_output").item().decode()

    with (
        grpcclient.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as triton,
        server.client() as client,
    ):
        triton.start_stream(lambda result, error: inbox.put((result, error)))
        for name in ("a", "b"):
            send(name, LONG)
        send("c", {"cancel": True})
        assert json.loads(take()) is False
        send("", {"cancel": True})
        assert "needs the id" in take()
        for name in ("a", "b"):
            send(name, {"cancel": True})
            assert sorted([take(), take()]) == ["CANCELLED: the caller left", "true"]
        wait_for(lambda: client.info()["kv_pages"] == 0)


@pytest.fixture
def calls(monkeypatch):
    """Every stream that the client opens."""
    opened, build = [], service_pb2_grpc.GRPCInferenceServiceStub.__init__

    def spy(stub, channel):
        build(stub, channel)
        real = stub.ModelStreamInfer
        stub.ModelStreamInfer = lambda *a, **k: opened.append(real(*a, **k)) or opened[-1]

    monkeypatch.setattr(service_pb2_grpc.GRPCInferenceServiceStub, "__init__", spy)
    # A busy test machine must not look like a hung engine.
    monkeypatch.setattr(grpc_calls, "_PATIENCE_SECONDS", 60)
    return opened


def refuse_and_leave(server, calls):
    with server.client() as client:
        with pytest.raises(NotFoundError):
            client.generate([5], "nobody")
        with client.stream([5], **LONG) as stream:
            next(stream)
    return [call.code() for call in calls]


def refuse_and_leave_async(server, calls):
    async def run():
        async with server.async_client() as client:
            with pytest.raises(NotFoundError):
                await client.generate([5], "nobody")
            task = asyncio.create_task(client.generate_all([5], **LONG))
            await asyncio.to_thread(wait_for, lambda: server.metric("requests_running"))
            task.cancel()
            await asyncio.wait([task])
        return [await call.code() for call in calls]

    return asyncio.run(run())


@pytest.mark.parametrize("leave", [refuse_and_leave, refuse_and_leave_async])
@pytest.mark.parametrize("is_known", [True, False])
def test_a_stream_is_cancelled_only_if_the_engine_does_not_know_its_id(
    server, calls, monkeypatch, leave, is_known
):
    if not is_known:  # as when the notice reaches another instance
        write = grpc_calls._notice
        monkeypatch.setattr(
            grpc_calls, "_notice", lambda r: write(type(r)(model_name=r.model_name, id="other"))
        )
    wait_for(lambda: server.metric("requests_running") == 0)
    before = server.metric("requests_total", outcome="CANCELLED")
    ok, cancelled = grpc.StatusCode.OK, grpc.StatusCode.CANCELLED
    assert leave(server, calls) == [ok, ok if is_known else cancelled, ok]
    wait_for(lambda: server.metric("requests_total", outcome="CANCELLED") > before)
