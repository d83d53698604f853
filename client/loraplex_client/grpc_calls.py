"""One request on a gRPC stream of its own, and how to leave it early.

Triton 2.51 leaks a request whose stream is cancelled just as it ends, and with it the model. So a
stream is read to its end whenever it can be. A caller who leaves asks the engine to end the
request, and the stream is cancelled only if that fails.
"""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from typing import Any

import grpc
from tritonclient.grpc import InferResult, service_pb2

_PATIENCE_SECONDS = 1.0
# The engine does not know a request that is another instance's, or that has only just ended.
_LATE_SECONDS = 0.05


def responses(
    stub: Any, request: Any, timeout: float | None, leaving: set[threading.Thread]
) -> Generator[Any, None, None]:
    """`leaving` holds the threads that see abandoned requests out."""
    call = stub.ModelStreamInfer(iter([request]), timeout)
    try:
        for response in call:
            if _is_last(response):
                _drain(call)
            yield response
    finally:
        if not call.done():
            # The collector may close this on any thread, gRPC's own included, so it cannot wait.
            thread = threading.Thread(target=_withdraw, args=(stub, request, call), daemon=True)
            if not sys.is_finalizing():
                with suppress(RuntimeError):  # Python 3.12 starts no thread in an exit handler
                    thread.start()
                    leaving.difference_update([old for old in list(leaving) if not old.is_alive()])
                    leaving.add(thread)


def _drain(call: Any) -> None:
    with suppress(grpc.RpcError):
        deque(call, 0)


def _withdraw(stub: Any, request: Any, call: Any) -> None:
    try:
        with suppress(grpc.RpcError, ValueError):  # the second is a closed channel
            answers = list(stub.ModelStreamInfer(iter([_notice(request)]), _PATIENCE_SECONDS))
            timer = threading.Timer(_patience(answers), call.cancel)
            timer.daemon = True
            timer.start()
            _drain(call)
            timer.cancel()
    finally:
        call.cancel()


async def async_responses(
    stub: Any, request: Any, timeout: float | None, leaving: set[asyncio.Task[None]]
) -> AsyncGenerator[Any, None]:
    """`leaving` holds the tasks that see abandoned requests out."""
    call = stub.ModelStreamInfer(iter([request]), timeout=timeout)
    try:
        while True:
            reading = asyncio.create_task(_read(call))
            # gRPC cancels the stream if a read is cancelled.
            response = await asyncio.shield(reading)
            if isinstance(response, grpc.RpcError):
                raise response
            if response is grpc.aio.EOF:
                return
            yield response
    finally:
        if not call.done():
            task = asyncio.create_task(_withdraw_async(stub, request, call, reading))
            leaving.add(task)
            task.add_done_callback(leaving.discard)


async def _read(call: Any) -> Any:
    """Returns an error rather than raising it, since nobody may be waiting."""
    try:
        response = await call.read()
    except grpc.RpcError as error:
        return error
    if response is not grpc.aio.EOF and _is_last(response):
        await _drain_async(call)
    return response


async def _drain_async(call: Any) -> None:
    with suppress(grpc.RpcError):
        while await call.read() is not grpc.aio.EOF:
            pass


async def _withdraw_async(stub: Any, request: Any, call: Any, reading: asyncio.Task[Any]) -> None:
    try:
        with suppress(grpc.RpcError, grpc.aio.UsageError, TimeoutError):
            notice = stub.ModelStreamInfer(iter([_notice(request)]), timeout=_PATIENCE_SECONDS)
            async with asyncio.timeout(_patience([answer async for answer in notice])):
                await reading
                await _drain_async(call)
    finally:
        call.cancel()


def _notice(request: Any) -> Any:
    notice = service_pb2.ModelInferRequest(model_name=request.model_name, id=request.id)
    notice.parameters["cancel"].bool_param = True
    # Triton wants an input.
    notice.inputs.add(name="stream", datatype="BOOL", shape=(1, 1))
    notice.raw_input_contents.append(b"\0")
    return notice


def _patience(answers: list[Any]) -> float:
    results = (InferResult(a.infer_response) for a in answers if not a.error_message)
    is_found = any(result.as_numpy("text_output").item() == b"true" for result in results)
    return _PATIENCE_SECONDS if is_found else _LATE_SECONDS


def _is_last(response: Any) -> bool:
    is_final = response.infer_response.parameters["triton_final_response"].bool_param
    return is_final or bool(response.error_message)
