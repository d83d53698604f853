"""One model instance: an engine on its own thread, between Triton's requests and the responder."""

import gc
import json
import logging
import threading
from concurrent.futures import Future
from typing import Any

from loraplex.engine import Engine, Request
from loraplex.errors import InvalidArgumentError, LoraplexError, StoppedError, as_loraplex_error
from loraplex.ranks.resources import worker_pool
from loraplex.serving.control import answer_control
from loraplex.serving.inputs import Control, read_request
from loraplex.serving.placement import Placement
from loraplex.serving.responder import Channel, Responder

log = logging.getLogger(__name__)


class Instance:
    def __init__(self, placement: Placement) -> None:
        self.failure: LoraplexError | None = None  # why the engine stopped, if it has
        self._name = placement.instance
        self._stopping = threading.Event()
        self._responder = Responder(self._cancel)
        self._controls = worker_pool("control", 2)
        built: Future[Engine] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(placement, built), name="loraplex-engine", daemon=True
        )
        self._thread.start()
        self._engine = built.result()

    def accept(self, triton_request: Any) -> None:
        """Never raises, since that would fail every request in the dynamic batcher's group."""
        channel = Channel(
            triton_request.get_response_sender(), frozenset(triton_request.requested_output_names())
        )
        key: object = object()
        try:
            try:
                tensors = {tensor.name(): tensor.as_numpy() for tensor in triton_request.inputs()}
                key = read_request(tensors, _parameters(triton_request))
                channel.stream = isinstance(key, Request) and key.stream
            finally:
                self._responder.open(key, channel)
            if self.failure:
                self._responder.reply(key, self.failure)
            elif isinstance(key, Request):
                self._engine.submit(key)
            else:
                self._controls.submit(self._answer, key)
        except Exception as error:
            self._responder.reply(key, as_loraplex_error(error))

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(5)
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
        built.set_result(engine)
        try:
            while not self._stopping.is_set():
                if updates := engine.step():
                    self._responder.post(updates)
        except StoppedError as error:
            self._fail(error)
        except BaseException as error:
            log.exception("the engine's loop failed")
            self._fail(LoraplexError(f"the engine has stopped: {error!r}"))
        finally:
            engine.close()

    def _fail(self, failure: LoraplexError) -> None:
        # Set first, so that each request is either open by now, or sees it in `accept`.
        self.failure = failure
        self._responder.fail_all(failure)
        log.critical("%s", failure)

    def _answer(self, control: Control) -> None:
        try:
            answer = answer_control(self._engine, self._name, control.fields)
            self._responder.reply(control, json.dumps(answer))
        except Exception as error:
            self._responder.reply(control, as_loraplex_error(error))

    def _cancel(self, key: object) -> None:
        if isinstance(key, Request):
            self._engine.abort(key)


def _parameters(triton_request: Any) -> str:
    try:
        return triton_request.parameters()
    except UnicodeDecodeError:
        raise InvalidArgumentError("the request's parameters are not valid UTF-8") from None
