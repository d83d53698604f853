"""gRPC, through tritonclient's stubs. Each request has its own stream on a shared channel,
because gRPC cancels whole streams."""

import asyncio
import threading
import uuid
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor, triton_to_np_dtype

from loraplex_client.errors import LoraplexError, UnreachableError, error_from_message
from loraplex_client.grpc_calls import async_responses, responses
from loraplex_client.inputs import Inputs, is_loopback
from loraplex_client.repository import control_error
from loraplex_client.results import Tensors

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # The default grows to two minutes, long after a restarted server is back.
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
# Under omit_unchanged, a response leaves out those of these that are as they were.
_STEADY = (
    *("index", "adapter_digest", "adapter_version", "call_format"),
    *("num_input_tokens", "num_cached_tokens", "num_output_tokens"),
)
_INDEX = service_pb2.RepositoryIndexRequest()


class GrpcTransport:
    def __init__(self, address: str, model: str, timeout: float | None) -> None:
        self._address, self._model, self._timeout = address, model, timeout
        self._channel = grpc.insecure_channel(address, _options(address))
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._leaving: set[threading.Thread] = set()

    def call(self, inputs: Inputs, model: str = "") -> Generator[Tensors, None, None]:
        request = _request(model or self._model, inputs)
        try:
            with closing(responses(self._stub, request, self._timeout, self._leaving)) as call:
                tensors: Tensors = {}
                for response in call:
                    yield (tensors := _tensors(response, tensors))
        except grpc.RpcError as error:
            raise _failure(self._address, error) from None

    def is_ready(self) -> bool:
        try:
            request = service_pb2.ModelReadyRequest(name=self._model)
            return self._stub.ModelReady(request, self._timeout).ready
        except grpc.RpcError:
            return False

    def index(self) -> list[dict[str, Any]]:
        with _repository_errors(self._address):
            return _entries(self._stub.RepositoryIndex(_INDEX, self._timeout))

    def control(self, model: str, *, load: bool) -> None:
        with _repository_errors(self._address):
            _control(self._stub, model, load, self._timeout)

    def close(self) -> None:
        for thread in list(self._leaving):
            thread.join()
        self._channel.close()


class AsyncGrpcTransport:
    def __init__(self, address: str, model: str, timeout: float | None) -> None:
        self._address, self._model, self._timeout = address, model, timeout
        self._channel: Any = None
        self._leaving: set[asyncio.Task[None]] = set()

    @property
    def _stub(self) -> Any:
        # A channel belongs to the event loop that runs when it is made, so it waits for one.
        if self._channel is None:
            self._channel = grpc.aio.insecure_channel(self._address, _options(self._address))
            self._made_stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        return self._made_stub

    async def call(self, inputs: Inputs, model: str = "") -> AsyncGenerator[Tensors, None]:
        request = _request(model or self._model, inputs)
        call = async_responses(self._stub, request, self._timeout, self._leaving)
        try:
            async with aclosing(call):
                tensors: Tensors = {}
                async for response in call:
                    yield (tensors := _tensors(response, tensors))
        except grpc.RpcError as error:
            raise _failure(self._address, error) from None

    async def is_ready(self) -> bool:
        try:
            request = service_pb2.ModelReadyRequest(name=self._model)
            return (await self._stub.ModelReady(request, timeout=self._timeout)).ready
        except grpc.RpcError:
            return False

    async def index(self) -> list[dict[str, Any]]:
        with _repository_errors(self._address):
            return _entries(await self._stub.RepositoryIndex(_INDEX, timeout=self._timeout))

    async def control(self, model: str, *, load: bool) -> None:
        with _repository_errors(self._address):
            await _control(self._stub, model, load, self._timeout)

    async def close(self) -> None:
        await asyncio.gather(*self._leaving, return_exceptions=True)
        if self._channel is not None:
            await self._channel.close()


def _options(address: str) -> list[tuple[str, int]]:
    return [*_OPTIONS, ("grpc.enable_http_proxy", int(not is_loopback(address)))]


def _request(model: str, inputs: Inputs) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model, id=uuid.uuid4().hex)
    if inputs.get("stream"):
        request.parameters["omit_unchanged"].bool_param = True
    for name, value in inputs.items():
        items = value if isinstance(value, list) else [value]
        if isinstance(items[0], str | bytes):
            encoded = [item.encode() if isinstance(item, str) else item for item in items]
            datatype, data = "BYTES", serialize_byte_tensor(np.array(encoded, object)).item()
        elif isinstance(value, bool):
            datatype, data = "BOOL", bytes([value])
        else:
            datatype, data = "INT32", np.array(value, np.int32).tobytes()
        request.inputs.add(name=name, datatype=datatype, shape=(1, len(items)))
        request.raw_input_contents.append(data)
    return request


def _tensors(response: Any, before: Tensors) -> Tensors:
    if response.error_message:
        raise error_from_message(response.error_message)
    tensors = {name: before[name] for name in _STEADY if name in before}
    result = response.infer_response
    for output, data in zip(result.outputs, result.raw_output_contents, strict=True):
        if output.datatype == "BYTES":
            tensors[output.name] = [text.decode() for text in deserialize_bytes_tensor(data)]
        else:
            tensors[output.name] = np.frombuffer(data, triton_to_np_dtype(output.datatype)).tolist()
    return tensors


def _entries(index: Any) -> list[dict[str, Any]]:
    return [{"name": m.name, "state": m.state, "reason": m.reason} for m in index.models]


def _control(stub: Any, model: str, load: bool, timeout: float | None) -> Any:
    call = "RepositoryModelLoad" if load else "RepositoryModelUnload"
    request = getattr(service_pb2, f"{call}Request")(model_name=model)
    return getattr(stub, call)(request, timeout=timeout)


@contextmanager
def _repository_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        # Triton's refusal to load has the same status as a broken connection.
        if "load" in (details := error.details() or ""):
            raise control_error(details) from None
        raise _failure(address, error) from None


def _failure(address: str, error: Any) -> LoraplexError:
    codes = grpc.StatusCode
    if error.code() in (codes.UNAVAILABLE, codes.CANCELLED, codes.DEADLINE_EXCEEDED):
        return UnreachableError(f"no answer from grpc://{address}: {error.details()}")
    return error_from_message(error.details() or str(error.code()))
