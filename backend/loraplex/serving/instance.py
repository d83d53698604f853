"""One model instance: an engine on its own thread, between Triton's requests and the responder."""

import gc
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from loraplex.board import Card, Order
from loraplex.engine import Engine, Request
from loraplex.errors import (
    InvalidArgumentError,
    LoraplexError,
    StoppedError,
    UnavailableError,
    as_loraplex_error,
)
from loraplex.ranks.resources import worker_pool
from loraplex.serving.contract import UNLOADING
from loraplex.serving.control import answer_control
from loraplex.serving.inputs import Cancel, Control, read_request
from loraplex.serving.metrics import Metrics
from loraplex.serving.placement import Placement
from loraplex.serving.responder import Channel, Responder
from loraplex.serving.turns import Turns, work_of
from loraplex.serving.vllm_dialect import VllmCall

log = logging.getLogger(__name__)

_ORDER_SECONDS, _RETIRE_SECONDS = 0.1, 5
_STOPPING = "the server is stopping or restarting. Try again"


class Instance:
    def __init__(self, placement: Placement) -> None:
        self.failure: LoraplexError | None = None  # why the engine stopped, if it has
        self._placement = placement
        self._stopping = threading.Event()
        self._card = Card.create(placement.model, placement.generation)
        self._turns = Turns(self._card, placement.num_instances)
        self._responder = Responder(self._cancel, self._card)
        self._controls = worker_pool("control", 8)
        built: Future[Engine] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(placement, built), name="loraplex-engine", daemon=True
        )
        self._thread.start()
        try:
            self._engine = built.result()
        except BaseException:
            self._card.remove()
            raise
        self._image_placeholder = self._engine.info()["image_placeholder"]
        self._metrics = Metrics(self._engine.inspector, placement.model)

    @property
    def is_ready(self) -> bool:
        return self.failure is None and self._card.order < Order.DRAIN

    def execute(self, triton_requests: list[Any]) -> None:
        for triton_request in triton_requests:
            self._accept(triton_request)
        self._card.note_full(self._engine.inspector.is_full())
        self._turns.wait()

    def _accept(self, triton_request: Any) -> None:
        """Never raises, since that would fail every request in the dynamic batcher's group."""
        channel = Channel(
            triton_request.get_response_sender(), frozenset(triton_request.requested_output_names())
        )
        key: object = object()
        try:
            try:
                tensors = {tensor.name(): tensor.as_numpy() for tensor in triton_request.inputs()}
                parameters = _read_text(triton_request.parameters, "parameters")
                if self._placement.speaks_vllm:
                    call = VllmCall(tensors, parameters, self._image_placeholder)
                    key, channel.arrays = call.request, call.arrays
                else:
                    key = read_request(tensors, parameters)
                if not isinstance(key, Cancel):
                    channel.request_id = _read_text(triton_request.request_id, "id")
                if isinstance(key, Request):
                    channel.stream, channel.work = key.stream, work_of(key)
            finally:
                self._responder.open(key, channel)
            if isinstance(key, Cancel):
                if not (request_id := _read_text(triton_request.request_id, "id")):
                    raise InvalidArgumentError("cancel needs the id of the request to end")
                self._responder.cancel(key, request_id)
            elif not self.is_ready:
                self._responder.reply(key, self.failure or UnavailableError(_STOPPING))
            elif isinstance(key, Request):
                self._engine.submit(key)
                if channel.is_cancelled:  # so soon that the engine did not know the request yet
                    self._engine.abort(key)
            else:
                self._controls.submit(self._answer, key)
        except Exception as error:
            self._responder.reply(key, as_loraplex_error(error))

    def close(self) -> None:
        self._stopping.set()
        self._card.remove()
        self._thread.join(5)
        self._metrics.close()
        self._responder.close()
        self._controls.shutdown(wait=False, cancel_futures=True)

    def _run(self, placement: Placement, built: Future[Engine]) -> None:
        # Built on this thread, because the CUDA device and OpenMP's threads belong to a thread.
        try:
            engine = Engine(placement.settings, placement.device, placement.sharers)
        except BaseException as error:
            built.set_exception(error)
            return
        # Otherwise each full collection walks all of torch and transformers, stalling every stream.
        gc.collect()
        gc.freeze()
        step_timeout = engine.inspector.step_timeout()
        built.set_result(engine)
        threading.Thread(target=self._obey, name="loraplex-orders", daemon=True).start()
        try:
            while not self._stopping.is_set():
                self._card.promise(step_timeout)
                if updates := engine.step():
                    self._responder.post(updates)
                self._card.note_full(engine.inspector.is_full())
        except StoppedError as error:
            self._fail(error)
        except BaseException as error:
            log.exception("the engine's loop failed")
            self._fail(LoraplexError(f"the engine has stopped: {error!r}"))
        finally:
            engine.close()

    def _obey(self) -> None:
        """Apart from the engine's thread, so that open requests can be failed while that hangs."""
        busy = time.monotonic()
        while not self._stopping.wait(_ORDER_SECONDS):
            if self._card.order == Order.ABORT:
                self._responder.fail_all(self.failure or UnavailableError(_STOPPING))
            if self._card.order != Order.RETIRE or self._card.num_open:
                busy = time.monotonic()
            elif time.monotonic() - busy > _RETIRE_SECONDS:
                # Triton 2.51 can leak a cancelled request, and then never finalizes this copy.
                log.info(UNLOADING)
                self.close()
                os._exit(0)

    def _fail(self, failure: LoraplexError) -> None:
        # Set first, so that each request is either open by now, or sees it in `_accept`.
        self.failure = failure
        self._responder.fail_all(failure)
        log.critical("%s", failure)

    def _answer(self, control: Control) -> None:
        try:
            answer = answer_control(
                self._engine.inspector, self._placement.instance, control.fields
            )
            self._responder.reply(control, json.dumps(answer))
        except Exception as error:
            self._responder.reply(control, as_loraplex_error(error))

    def _cancel(self, key: object) -> None:
        if isinstance(key, Request):
            self._engine.abort(key)


def _read_text(read: Callable[[], str], name: str) -> str:
    try:
        return read()
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"the request's {name} must be valid UTF-8") from None
