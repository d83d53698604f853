"""The one thread that touches response senders.

A send takes about 390 µs and a cancellation check 80 µs, so neither belongs on the engine
thread. One owner also means that no sender is used after its final flag, which in Triton reads
freed memory, and that each gets exactly one final flag, which Triton does not add.
"""

import contextlib
import json
import logging
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import triton_python_backend_utils as pb_utils

from loraplex.board import Card
from loraplex.engine.request import Output, Update
from loraplex.errors import CancelledError, LoraplexError, UnavailableError
from loraplex.serving.outputs import output_arrays, to_arrays

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_POLLS_AT_ONCE = 128
# With the header triton_grpc_error, Triton 2.51 can crash if an error comes back while it is
# still setting up the stream. An error waits until its request is this old.
_ERROR_DELAY_SECONDS = 0.03


@dataclass
class Channel:
    """The way back to one caller."""

    sender: Any
    requested: frozenset[str]
    request_id: str = ""
    stream: bool = False
    work: int = 0
    arrays: Callable[[Sequence[Output], frozenset[str]], dict[str, np.ndarray]] = output_arrays
    unsent: dict[int, Output] = field(default_factory=dict)  # by sample
    is_cancelled: bool = False
    opened: float = field(default_factory=time.monotonic)


class _Open(NamedTuple):
    key: object
    channel: Channel


class _Reply(NamedTuple):
    key: object
    answer: str | LoraplexError


class _Cancel(NamedTuple):
    key: object
    request_id: str


_Body = Sequence[Output] | str | LoraplexError
_Message = _Open | _Reply | _Cancel | list[Update] | LoraplexError | None


class Responder:
    """Its methods only queue a message, and may be called from any thread."""

    def __init__(self, on_cancel: Callable[[Any], None], card: Card) -> None:
        self._on_cancel = on_cancel
        self._card, self._card_lock = card, threading.Lock()
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._channels: OrderedDict[object, Channel] = OrderedDict()  # least lately polled first
        self._failed: dict[object, LoraplexError] = {}  # not yet sent
        self._thread = threading.Thread(target=self._run, name="loraplex-responder", daemon=True)
        self._thread.start()

    def open(self, key: object, channel: Channel) -> None:
        self._count(channel, 1)
        self._inbox.put(_Open(key, channel))

    def reply(self, key: object, answer: str | LoraplexError) -> None:
        """Ends a request with one text, or with an error."""
        self._inbox.put(_Reply(key, answer))

    def cancel(self, key: object, request_id: str) -> None:
        """Ends the requests with that id, and answers `key` with whether there were any."""
        self._inbox.put(_Cancel(key, request_id))

    def post(self, updates: list[Update]) -> None:
        self._inbox.put(updates)

    def fail_all(self, error: LoraplexError) -> None:
        self._inbox.put(error)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join(5)

    def _count(self, channel: Channel, change: int) -> None:
        with self._card_lock:
            self._card.count(change, change * channel.work)

    def _run(self) -> None:
        try:
            self._respond()
        except Exception as error:  # no request could end, so `serve` must start over
            log.exception("the responder failed")
            log.critical("the responder has stopped: %r", error)

    def _respond(self) -> None:
        next_poll = 0.0
        while True:
            messages = []
            with contextlib.suppress(queue.Empty):
                wait = _ERROR_DELAY_SECONDS / 3 if self._failed else _POLL_SECONDS
                messages.append(self._inbox.get(timeout=wait))
                # All that has piled up is taken at once, so a lagging stream is merged.
                messages += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
            updates: list[Update] = []
            for message in messages:
                if isinstance(message, _Open):
                    self._channels[message.key] = message.channel
                elif isinstance(message, _Reply):
                    self._finish(message.key, message.answer)
                elif isinstance(message, _Cancel):
                    self._cancel_by_id(*message)
                elif isinstance(message, LoraplexError):
                    self._failed = dict.fromkeys(self._channels, message) | self._failed
                elif message is not None:
                    updates += message
            self._deliver(updates)
            self._send_errors()
            if any(message is None for message in messages):
                for key in list(self._channels):
                    self._send(key, UnavailableError("the model is shutting down"), True)
                return
            if time.monotonic() >= next_poll:
                self._poll()
                next_poll = time.monotonic() + _POLL_SECONDS

    def _deliver(self, updates: Sequence[Update]) -> None:
        latest: dict[object, Update] = {}
        for update in updates:
            if channel := self._channels.get(update.request):
                latest[update.request] = update
                for output in update.outputs:
                    if channel.unsent.setdefault(output.index, output) is not output:
                        channel.unsent[output.index].extend(output)
        for key, update in latest.items():
            channel = self._channels[key]
            outputs, channel.unsent = list(channel.unsent.values()), {}
            groups = [[o] for o in outputs] if channel.stream or not outputs else [outputs]
            for group in groups:
                final = update.final and not update.error and group is groups[-1]
                self._send(key, group, final)
            if update.error:
                self._finish(key, update.error)

    def _poll(self) -> None:
        for key, channel in list(islice(self._channels.items(), _POLLS_AT_ONCE)):
            self._channels.move_to_end(key)
            if channel.sender.is_cancelled():
                self._cancel(key)

    def _cancel_by_id(self, asker: object, request_id: str) -> None:
        keys = [key for key, channel in self._channels.items() if channel.request_id == request_id]
        for key in keys:
            self._cancel(key)
        self._send(asker, json.dumps(bool(keys)), True)

    def _cancel(self, key: object) -> None:
        self._channels[key].is_cancelled = True
        self._on_cancel(key)
        self._finish(key, CancelledError("the caller left"))

    def _finish(self, key: object, answer: str | LoraplexError) -> None:
        if isinstance(answer, str):
            self._send(key, answer, True)
        else:
            self._failed.setdefault(key, answer)

    def _send_errors(self) -> None:
        now = time.monotonic()
        for key in list(self._failed):
            channel = self._channels.get(key)
            if channel is None or now - channel.opened >= _ERROR_DELAY_SECONDS:
                self._send(key, self._failed.pop(key), True)

    def _send(self, key: object, body: _Body, final: bool) -> None:
        channel = self._channels.pop(key, None) if final else self._channels.get(key)
        if channel is None:
            return
        flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0
        try:
            channel.sender.send(_response(body, channel), flags)
        except Exception as error:  # such as a full /dev/shm. This thread must outlive it
            log.error("could not send a response: %s", error)
            self._on_cancel(key)
            self._channels.pop(key, None)
            with contextlib.suppress(Exception):
                failure = _response(LoraplexError(f"could not send the response: {error}"), channel)
                channel.sender.send(failure, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        if key not in self._channels:
            self._count(channel, -1)


def _response(body: _Body, channel: Channel) -> Any:
    if isinstance(body, LoraplexError):
        # Most routes lose the code, so the message carries it too.
        message = f"{body.code}: {body}".encode(errors="backslashreplace").decode()
        error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, body.code))
        return pb_utils.InferenceResponse(output_tensors=[], error=error)
    if isinstance(body, str):
        arrays = to_arrays({"text_output": [body]}, channel.requested)
    else:
        arrays = channel.arrays(body, channel.requested)
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, a) for name, a in arrays.items()])
