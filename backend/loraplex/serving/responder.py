"""The one thread that touches response senders.

A send takes about 390 µs and a cancellation check 80 µs, so neither belongs on the engine
thread. One owner also means that no sender is used after its final flag, which in Triton reads
freed memory, and that each gets exactly one final flag, which Triton does not add.
Tenants take turns at the sends, so a tenant with many streams delays only its own.
"""

import contextlib
import json
import logging
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from loraplex.engine import Output, Request, Update
from loraplex.inputs.workers import FairWorkers
from loraplex.runtime.errors import (
    CancelledError,
    LoraplexError,
    UnavailableError,
    as_loraplex_error,
)
from loraplex.runtime.status import InstanceStatus, State
from loraplex.serving.outputs import output_arrays, to_arrays

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_POLLS_AT_ONCE = 128
# With the header triton_grpc_error, Triton 2.51 can crash if an error comes back while it is
# still setting up the stream. An error waits until its request is this old.
_ERROR_DELAY_SECONDS = 0.03
# A response with more scores takes milliseconds to lay out, which another thread does.
_MANY_SCORES = 2000

_Arrays = dict[str, np.ndarray]


@dataclass(eq=False)
class Channel:
    """The way back to one caller. Only the responder writes `unsent` and the fields below it."""

    sender: Any
    requested: frozenset[str]
    request_id: str = ""
    tenant: str = ""
    arrays: Callable[[Sequence[Output], frozenset[str]], _Arrays] = output_arrays
    unsent: dict[int, Output] = field(default_factory=dict)  # by sample
    is_whole: bool = False  # nothing follows the unsent outputs
    ending: str | LoraplexError | None = None  # a last text or error, sent after the unsent outputs
    request: Request | None = None
    load: int = 0  # its estimated output tokens, for balancing instances
    is_laying_out: bool = False
    is_cancelled: bool = False
    is_closed: bool = False
    opened: float = field(default_factory=time.monotonic)


_Body = _Arrays | str | LoraplexError


class Responder:
    """Its public methods only queue a call for its thread, and may be called from any thread."""

    def __init__(self, on_cancel: Callable[[Request], None], status: InstanceStatus) -> None:
        self._on_cancel = on_cancel
        self._status, self._status_lock = status, threading.Lock()
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._channels: OrderedDict[Channel, None] = OrderedDict()  # least lately polled first
        self._by_request: dict[Request, Channel] = {}
        self._by_id: dict[str, dict[Channel, None]] = {}
        # By tenant, the channels with something to send. The next to be served is first.
        self._due: OrderedDict[str, OrderedDict[Channel, None]] = OrderedDict()
        self._too_young: list[Channel] = []  # for their errors
        self._layout_workers = FairWorkers("layout", 2, 1)
        self._thread = threading.Thread(target=self._run, name="loraplex-responder", daemon=True)
        self._thread.start()

    def open(self, channel: Channel) -> None:
        with self._status_lock:
            self._status.add_load(1, 0)
        self._inbox.put(partial(self._open, channel))

    def attach(self, channel: Channel, request: Request, load: int) -> None:
        """From now on that request's updates go to the channel."""
        with self._status_lock:
            if not channel.is_closed:
                channel.request, channel.load = request, load
                self._status.add_load(0, load)
        self._inbox.put(partial(self._attach, channel, request))

    def reply(self, channel: Channel, answer: str | LoraplexError) -> None:
        """Ends a request with one text, or with an error."""
        self._inbox.put(partial(self._finish, [channel], answer))

    def cancel(self, asker: Channel) -> None:
        """Ends the requests that have the asker's id, and tells it whether there were any."""
        self._inbox.put(partial(self._cancel_by_id, asker))

    def post(self, updates: list[Update]) -> None:
        self._inbox.put(partial(self._take, updates))

    def fail_all(self, error: LoraplexError) -> None:
        self._inbox.put(partial(self._finish, self._channels, error))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join(5)
        self._layout_workers.close()

    def _run(self) -> None:
        try:
            self._respond()
        except Exception as error:  # no request could end, so `serve` must start over
            log.exception("the responder failed")
            self._status.set_failed(State.FAILED, f"the responder has stopped: {error!r}")

    def _respond(self) -> None:
        next_poll = next_retry = 0.0
        while self._read_inbox():
            self._send_next()
            if self._too_young and time.monotonic() >= next_retry:
                while self._too_young:
                    self._mark_due(self._too_young.pop())
                next_retry = time.monotonic() + _ERROR_DELAY_SECONDS / 3
            if time.monotonic() >= next_poll:
                self._poll()
                next_poll = time.monotonic() + _POLL_SECONDS
        while self._due:
            self._send_next()
        for channel in list(self._channels):
            self._send(channel, UnavailableError("the model is shutting down"), True)

    def _read_inbox(self) -> bool:
        """Takes all that has piled up, so a lagging stream is merged. False once it is closed."""
        calls = []
        if not self._due:
            with contextlib.suppress(queue.Empty):
                wait = _ERROR_DELAY_SECONDS / 3 if self._too_young else _POLL_SECONDS
                calls.append(self._inbox.get(timeout=wait))
        calls += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
        for call in filter(None, calls):
            call()
        return None not in calls

    def _open(self, channel: Channel) -> None:
        self._channels[channel] = None
        self._by_id.setdefault(channel.request_id, {})[channel] = None

    def _attach(self, channel: Channel, request: Request) -> None:
        if not channel.is_closed:
            self._by_request[request] = channel

    def _take(self, updates: Sequence[Update]) -> None:
        for update in updates:
            channel = self._by_request.get(update.request)
            if channel is None or channel.ending is not None:
                continue
            for output in update.outputs:
                if channel.unsent.setdefault(output.index, output) is not output:
                    channel.unsent[output.index].extend(output)
            channel.is_whole, channel.ending = update.final and not update.error, update.error
            self._mark_due(channel)

    def _finish(self, channels: Iterable[Channel], answer: str | LoraplexError) -> None:
        for channel in channels:
            if channel.ending is None:
                channel.ending = answer
                self._mark_due(channel)

    def _poll(self) -> None:
        for channel in list(islice(self._channels, _POLLS_AT_ONCE)):
            self._channels.move_to_end(channel)
            if not channel.is_cancelled and channel.sender.is_cancelled():
                self._cancel(channel)

    def _cancel_by_id(self, asker: Channel) -> None:
        self._forget_id(asker)
        channels = self._by_id.get(asker.request_id, {})
        for channel in channels:
            self._cancel(channel)
            asker.tenant = channel.tenant  # so a flood of these waits its own tenant's turn
        self._finish([asker], json.dumps(bool(channels)))

    def _cancel(self, channel: Channel) -> None:
        channel.is_cancelled, channel.is_whole, channel.unsent = True, False, {}
        if channel.request:
            self._on_cancel(channel.request)
        self._finish([channel], CancelledError("the caller left"))

    def _mark_due(self, channel: Channel) -> None:
        self._due.setdefault(channel.tenant, OrderedDict())[channel] = None

    def _send_next(self) -> None:
        """One response, of the next tenant's next channel."""
        if not self._due:
            return
        tenant, channels = self._due.popitem(last=False)
        channel, _ = channels.popitem(last=False)
        if channels:
            self._due[tenant] = channels
        if channel.is_closed or channel.is_laying_out:
            return
        if channel.unsent:
            self._send_outputs(channel)
        elif isinstance(channel.ending, LoraplexError) and (
            time.monotonic() - channel.opened < _ERROR_DELAY_SECONDS
        ):
            self._too_young.append(channel)
        elif channel.ending is not None:
            self._send(channel, channel.ending, True)

    def _send_outputs(self, channel: Channel) -> None:
        def lay_out() -> _Body:
            try:
                return channel.arrays(outputs, channel.requested)
            except Exception as error:
                return as_loraplex_error(error)

        def send(body: _Body) -> None:
            channel.is_laying_out = False
            self._send(channel, body, final or isinstance(body, LoraplexError))
            if channel.unsent or channel.ending is not None:
                self._mark_due(channel)

        count = 1 if channel.request and channel.request.stream else None
        outputs = [channel.unsent.pop(index) for index in list(islice(channel.unsent, count))]
        final = channel.is_whole and not channel.unsent
        if _count_scores(outputs) < _MANY_SCORES:
            send(lay_out())
        else:
            channel.is_laying_out = True
            self._layout_workers.submit(
                channel.tenant, lambda: self._inbox.put(partial(send, lay_out()))
            )

    def _send(self, channel: Channel, body: _Body, final: bool) -> None:
        flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0
        try:
            channel.sender.send(_response(body, channel), flags)
        except Exception as error:  # such as a full /dev/shm. This thread must outlive it
            log.error("could not send a response: %s", error)
            body, final = LoraplexError(f"could not send the response: {error}"), True
            with contextlib.suppress(Exception):
                flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
                channel.sender.send(_response(body, channel), flags)
        if final:
            self._close(channel)
        if isinstance(body, LoraplexError) and channel.request and not channel.is_cancelled:
            self._on_cancel(channel.request)  # in case it is still running

    def _close(self, channel: Channel) -> None:
        with self._status_lock:
            channel.is_closed = True
            self._status.add_load(-1, -channel.load)
        channel.sender = None  # a worker may keep the channel for a while yet
        del self._channels[channel]
        self._forget_id(channel)
        if channel.request:
            self._by_request.pop(channel.request, None)

    def _forget_id(self, channel: Channel) -> None:
        if channel in (sharers := self._by_id.get(channel.request_id, {})):
            del sharers[channel]
            if not sharers:
                del self._by_id[channel.request_id]


def _count_scores(outputs: Sequence[Output]) -> int:
    """Roughly, by each list's last token."""
    lists = (x for output in outputs for x in (output.logprobs, output.prompt_logprobs) if x)
    return sum(len(tokens) * len(tokens[-1] or ()) for tokens in lists)


def _response(body: _Body, channel: Channel) -> Any:
    if isinstance(body, LoraplexError):
        error = pb_utils.TritonError(body.wire_message, getattr(pb_utils.TritonError, body.code))
        return pb_utils.InferenceResponse(output_tensors=[], error=error)
    if isinstance(body, str):
        body = to_arrays({"text_output": [body]}, channel.requested)
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, a) for name, a in body.items()])
