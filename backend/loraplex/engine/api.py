"""The public `Engine`. The work is done by its loop."""

from collections import deque
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Literal, Self, overload

from loraplex.engine.answers import Answers
from loraplex.engine.loop import EngineLoop
from loraplex.engine.outputs import Output, Update
from loraplex.inputs.request import Request
from loraplex.runtime.errors import LoraplexError, UnavailableError
from loraplex.runtime.settings import Settings


class Engine:
    """One base model on one device or, with `tensor_parallel`, on a list such as cuda:0,1.

    Its methods may be called from any thread, and steps run one at a time. `sharers` is the
    number of engines on the device, among which the settings' memory and threads are shared out.
    """

    def __init__(self, settings: Settings, device: str = "auto", sharers: int = 1) -> None:
        self._loop = EngineLoop(settings, device, sharers)
        self.inspector = self._loop.inspector  # for the server, and no part of the public API

    def submit(self, request: Request) -> None:
        """Raises for bad sampling keys, or when full. Other faults come in the request's update."""
        self._loop.submit(request, self._loop.mailboxes.submitted)

    def abort(self, request: Request) -> None:
        """Frees the request's memory before the next step. It gets no more updates."""
        self._loop.abort(request)

    def step(self, wait: float = 0.1) -> list[Update]:
        """One forward pass. With nothing to run, it first waits up to `wait` seconds for work.

        Returns the news of the requests from `submit`, with any that came while `generate` ran.
        Raises UnavailableError, now and from then on, if a rank has died.
        """
        return self._loop.step(self._loop.mailboxes.submitted, wait)

    @overload
    def generate(
        self, requests: Iterable[Request], *, return_exceptions: Literal[False] = False
    ) -> list[list[Output]]: ...

    @overload
    def generate(
        self, requests: Iterable[Request], *, return_exceptions: bool
    ) -> list[list[Output] | LoraplexError]: ...

    def generate(self, requests: Iterable[Request], *, return_exceptions: bool = False) -> Any:
        """Runs the requests together, and returns each one's samples.

        The first error ends them all and is raised. With `return_exceptions`, an error takes the
        place of its request's samples, and the other requests go on.
        """
        requests, mailbox = list(requests), deque[Update]()
        answers = Answers(requests, keeps_errors=return_exceptions)
        unsent = list(reversed(answers.unfinished))
        try:
            while answers.unfinished:
                while unsent and not self.inspector.is_full():
                    try:
                        self._loop.submit(unsent[-1], mailbox)
                    except UnavailableError:  # another thread took the last place
                        break
                    except LoraplexError as error:
                        answers.take(Update(unsent[-1], (), True, error))
                    unsent.pop()
                for update in self._loop.step(mailbox, 0.1) if answers.unfinished else ():
                    answers.take(update)
        finally:
            if answers.unfinished:
                self._loop.abort_now(answers.unfinished, mailbox)
        return [answers.of(request) for request in requests]

    def tokenize(self, request: Request) -> list[int]:
        return self.inspector.tokenize(request)

    def adapters(self) -> list[dict[str, Any]]:
        return self.inspector.adapters()

    def info(self) -> dict[str, Any]:
        return self.inspector.info()

    def close(self) -> None:
        """Ends the worker threads, and the other ranks."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
