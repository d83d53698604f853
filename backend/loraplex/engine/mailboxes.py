"""Lets several callers share an engine: one steps at a time, and each gets only its own updates."""

import threading
from collections import deque
from collections.abc import Callable

from loraplex.engine.outputs import Update
from loraplex.inputs.request import Request

Mailbox = deque[Update]


class Mailboxes:
    """Safe to call from any thread. `on_new_thread` prepares a thread for its first turn."""

    def __init__(self, on_new_thread: Callable[[], None]) -> None:
        self.submitted: Mailbox = deque()  # for `step`. Each call of `generate` has its own
        self._on_new_thread = on_new_thread
        self._changed = threading.Condition()
        self._is_taken = False
        self._thread = threading.local()
        self._thread.is_known = True

    def post(self, mailbox: Mailbox, update: Update) -> None:
        with self._changed:
            mailbox.append(update)

    def collect(self, mailbox: Mailbox) -> list[Update]:
        with self._changed:
            return [mailbox.popleft() for _ in range(len(mailbox))]

    def discard(self, request: Request) -> None:
        """Drops its updates that `step` has yet to return."""
        with self._changed:
            updates = self.collect(self.submitted)
            self.submitted.extend(update for update in updates if update.request is not request)

    def take_turn(self, work: Callable[[], None]) -> None:
        """Does the work. If another thread is at its own, waits for the end of that instead."""
        with self._changed:
            if self._is_taken:
                self._changed.wait()
                return
            self._is_taken = True
        try:
            if not hasattr(self._thread, "is_known"):
                self._on_new_thread()
                self._thread.is_known = True
            work()
        finally:
            with self._changed:
                self._is_taken = False
                self._changed.notify_all()
