"""The worker processes as the first rank sees them: starting, telling, watching and ending them."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from loraplex.distributed.collectives import Collectives
from loraplex.distributed.link import Link, Start
from loraplex.runner.rank import RankPlan
from loraplex.runtime.errors import LoraplexError, StoppedError

# A broken collective is seen a moment before the death that explains it.
_EXPLANATION_SECONDS = 1
_POLL_SECONDS = 0.01
# Of shared work with no progress. Enough for a layer of a large model on a CPU, or a compilation.
HANG_SECONDS = 120


class _Worker:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        pairs = socket.socketpair(), socket.socketpair()
        # Adapters have a link of their own, so that a large one never holds up a step.
        self.steps, self.adapters = (Link(ours) for ours, _ in pairs)
        descriptors = [theirs.fileno() for _, theirs in pairs]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "loraplex.distributed.worker", *map(str, descriptors)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
        )
        for _, theirs in pairs:
            theirs.close()

    def reply(self) -> Any:
        """Raises what the worker raised, or says how it died."""
        try:
            message = self.steps.receive()
        except OSError:
            status = self.process.wait()
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise LoraplexError(f"rank {self.rank} died ({how})") from None
        if isinstance(message, LoraplexError):
            raise type(message)(f"rank {self.rank}: {message}")
        return message


class Workers:
    """They start loading at once. If one fails, all are ended."""

    def __init__(self, plan: RankPlan, folder: Path) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="loraplex-")
        rendezvous = f"{self._home.name}/rendezvous"
        self.group = Collectives(plan, rendezvous, self._wait)
        self._reports: dict[int, Any] = {}  # by rank
        self._failure: str | None = None
        self._stopped = threading.Event()
        self._stop_lock, self._adapters_lock = threading.Lock(), threading.Lock()
        self._began: dict[int, float] = {}  # shared work that is going on, by thread
        self._aborter = threading.Thread(target=self.group.abort, daemon=True)
        self._workers = [_Worker(rank) for rank in range(1, plan.shard.size)]
        for worker in self._workers:
            own = replace(plan, shard=plan.shard._replace(rank=worker.rank))
            with contextlib.suppress(OSError):  # its reply will say how it died
                worker.steps.send(Start(own, bytes(folder), rendezvous))

    def reports(self) -> list[Any]:
        """Waits until they have loaded. Returns what each one reported."""
        self.group.meet()
        while len(self._reports) < len(self._workers):
            if self._stopped.wait(_POLL_SECONDS):
                raise LoraplexError(str(self._failure))
        return [self._reports[worker.rank] for worker in self._workers]

    @contextlib.contextmanager
    def _wait(self) -> Iterator[None]:
        for worker in self._workers:
            worker.reply()
        for worker in self._workers:
            threading.Thread(target=self._watch, args=(worker,), daemon=True).start()
        threading.Thread(target=self._watch_for_a_hang, daemon=True).start()
        with self.in_step():
            self.tell([])
            yield

    def tell(self, messages: list[Any]) -> None:
        for worker in self._workers:
            worker.steps.send(messages)

    def deliver(self, key: int, shards: list[Any]) -> None:
        """From any thread. Returns once each worker has its own."""
        with self._adapters_lock, self.in_step():
            for worker, shard in zip(self._workers, shards, strict=True):
                worker.adapters.send((key, shard))
            for worker in self._workers:
                worker.adapters.receive()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """For work that all ranks share. After any fault in it they no longer agree on what is
        next, and a collective that was aborted leaves garbage."""
        if self._failure is None:
            self._began[threading.get_ident()] = time.monotonic()
            try:
                yield
            except Exception as error:
                self._stopped.wait(_EXPLANATION_SECONDS)
                self._stop(f"rank 0: {type(error).__name__}: {error}")
            finally:
                del self._began[threading.get_ident()]
        if self._failure is not None:
            raise StoppedError(f"the engine has stopped: {self._failure}")

    def close(self) -> None:
        self._stop("it was closed")
        for worker in self._workers:
            worker.process.wait()
            worker.steps.close()
            worker.adapters.close()
        self._aborter.join(5)
        self._home.cleanup()

    def _watch(self, worker: _Worker) -> None:
        try:
            self._reports[worker.rank] = worker.reply()
            worker.reply()
        except LoraplexError as error:
            self._stop(str(error))

    def _watch_for_a_hang(self) -> None:
        """torch's own timeouts see neither our links nor a replayed graph."""
        while not self._stopped.wait(1):
            began = min(self._began.copy().values(), default=math.inf)
            if time.monotonic() - max(began, self.group.last_sum) > HANG_SECONDS:
                self._stop(f"a rank has not answered for {HANG_SECONDS} s")

    def _stop(self, reason: str) -> None:
        with self._stop_lock:
            if self._failure is None:
                self._failure = reason
                for worker in self._workers:
                    worker.process.kill()
                self._aborter.start()
                self._stopped.set()
