"""One model instance: a running engine, between Triton's requests and the responder."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from loraplex.engine import Request
from loraplex.inputs.request import share_of
from loraplex.registry.names import first_name
from loraplex.runtime.errors import (
    InvalidArgumentError,
    LoraplexError,
    UnavailableError,
    as_loraplex_error,
)
from loraplex.runtime.status import ENGINES_APART, InstanceStatus, Order, State
from loraplex.serving.balancer import InstanceBalancer, work_of
from loraplex.serving.contract import UNLOADING
from loraplex.serving.engine_process import EngineProcess
from loraplex.serving.engine_thread import EngineThread, RunningEngine
from loraplex.serving.inputs import Cancel, Control, omits_unchanged, read_request
from loraplex.serving.lanes import Lanes, is_large
from loraplex.serving.metrics import Metrics
from loraplex.serving.outputs import ChangedArrays
from loraplex.serving.placement import Placement
from loraplex.serving.responder import Channel, Responder
from loraplex.serving.vllm_dialect import VllmCall

log = logging.getLogger(__name__)

_ORDER_SECONDS, _RETIRE_SECONDS = 0.1, 5
_STOPPING = "the server is stopping or restarting. Try again"


class Instance:
    def __init__(self, placement: Placement, status: InstanceStatus) -> None:
        self.failure: LoraplexError | None = None  # why the engine stopped, if it has
        self._placement = placement
        self._stopping = threading.Event()
        self._status = status
        self._balancer = InstanceBalancer(self._status, placement.num_instances)
        self._responder = Responder(self._cancel, self._status)
        self._engine: RunningEngine = (
            EngineProcess(placement, self._responder.post)
            if ENGINES_APART in os.environ
            else EngineThread(placement, status, self._responder.post, self._fail)
        )
        info = self._engine.control({"op": "info"})
        self._image_placeholder = info["image_placeholder"]
        self._lanes = Lanes(info["threads"], placement.settings.max_queue)
        self._metrics = Metrics(self._engine, placement.model)
        threading.Thread(target=self._follow_orders, name="loraplex-orders", daemon=True).start()

    @property
    def is_ready(self) -> bool:
        return (
            self._status.state != State.FAILED
            and self.failure is None
            and self._status.order < Order.DRAIN
        )

    def execute(self, triton_requests: list[Any]) -> None:
        for triton_request in triton_requests:
            self._accept(triton_request)
        self._status.set_full(self._engine.is_full())
        self._balancer.wait()

    def _accept(self, triton_request: Any) -> None:
        """Never raises, since that would fail every request in the dynamic batcher's group."""
        channel = Channel(
            triton_request.get_response_sender(), frozenset(triton_request.requested_output_names())
        )
        try:
            try:
                tensors = {tensor.name(): tensor.as_numpy() for tensor in triton_request.inputs()}
                parameters = _read_text(triton_request.parameters, "parameters")
                channel.request_id = _read_text(triton_request.request_id, "id")
                channel.tenant = _guess_tenant(tensors)
            finally:
                self._responder.open(channel)
            if is_large(tensors, parameters):
                # The copies outlive Triton's request.
                tensors = {name: tensor.copy() for name, tensor in tensors.items()}
                work = partial(self._start, channel, tensors, parameters, large=True)
                self._lanes.read(channel.tenant, partial(self._attempt, channel, work))
            else:
                self._start(channel, tensors, parameters, large=False)
        except Exception as error:
            self._responder.reply(channel, as_loraplex_error(error))

    def _start(
        self, channel: Channel, tensors: dict[str, np.ndarray], parameters: str, *, large: bool
    ) -> None:
        asked: Request | Control | Cancel
        if self._placement.speaks_vllm:
            call = VllmCall(tensors, parameters, self._image_placeholder)
            asked, channel.arrays = call.request, call.arrays
        else:
            asked = read_request(tensors, parameters)
            if omits_unchanged(parameters):
                channel.arrays = ChangedArrays()
        if isinstance(asked, Cancel):
            if not channel.request_id:
                raise InvalidArgumentError("cancel needs the id of the request to end")
            self._responder.cancel(channel)
        elif not self.is_ready:
            self._responder.reply(channel, self.failure or UnavailableError(_STOPPING))
        elif isinstance(asked, Request):
            if "text_output" in channel.requested and "thinking" not in channel.requested:
                asked = _with_thinking_in_text(asked)
            channel.tenant = _tenant_of(asked)
            self._responder.attach(channel, asked, work_of(asked))
            self._engine.submit(asked)
            if channel.is_cancelled:  # so soon that the engine did not know the request yet
                self._engine.abort(asked)
        else:
            work = partial(self._attempt, channel, partial(self._answer, channel, asked))
            self._lanes.answer(asked.fields, work, large=large)

    def _attempt(self, channel: Channel, work: Callable[[], None]) -> None:
        """On a worker, by which time the caller may have left."""
        try:
            if not channel.is_cancelled:
                work()
        except Exception as error:
            self._responder.reply(channel, as_loraplex_error(error))

    def close(self) -> None:
        self._stopping.set()
        self._status.remove()
        self._metrics.close()
        self._engine.close()
        self._responder.close()
        self._lanes.close()

    def _follow_orders(self) -> None:
        """Has its own thread, so that open requests can be failed while the engine's hangs."""
        busy = time.monotonic()
        while not self._stopping.wait(_ORDER_SECONDS):
            if ENGINES_APART in os.environ:  # or the engine's thread does it
                self._status.set_full(self._engine.is_full())
            if self._status.order == Order.ABORT:
                self._responder.fail_all(self.failure or UnavailableError(_STOPPING))
            if self._status.order != Order.RETIRE or self._status.num_open:
                busy = time.monotonic()
            elif time.monotonic() - busy > _RETIRE_SECONDS:
                # Triton 2.51 can leak a cancelled request, and then never finalizes this copy.
                log.info(UNLOADING)
                self.close()
                os._exit(0)

    def _fail(self, failure: LoraplexError) -> None:
        # Set first, so that each request is either open by now, or sees it in `_start`.
        self.failure = failure
        self._responder.fail_all(failure)
        self._status.set_failed(State.FAILED, str(failure))
        log.critical("%s", failure)

    def _answer(self, channel: Channel, control: Control) -> None:
        answer = self._engine.control(control.fields)
        if control.fields.get("op") == "info":
            answer["pid"] = os.getpid()
        self._responder.reply(channel, json.dumps(answer))

    def _cancel(self, request: Request) -> None:
        self._engine.abort(request)


def _guess_tenant(tensors: dict[str, np.ndarray]) -> str:
    """Before the request is read. No adapter's name starts with a dot."""
    if "control" in tensors:
        return ".control"
    name = next(tensors["adapter_id"].flat, b"") if "adapter_id" in tensors else b""
    return first_name(name.decode(errors="replace"))


def _tenant_of(request: Request) -> str:
    names = (request.adapter, *map(request.sampling.get, ("adapter_id", "lora_name")))
    return share_of(request, next((name for name in names if name and isinstance(name, str)), ""))


def _with_thinking_in_text(request: Request) -> Request:
    """For a config.pbtxt from before the output `thinking`, where the thinking would be lost."""
    keys = ("separate_thinking", "thinking_budget")
    if not request.sampling.get(keys[0]):
        return request
    return replace(request, sampling={k: x for k, x in request.sampling.items() if k not in keys})


def _read_text(read: Callable[[], str], name: str) -> str:
    try:
        return read()
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"the request's {name} must be valid UTF-8") from None
