"""The process of a rank other than the first. It decides nothing, and does as it is told."""

import contextlib
import os
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from loraplex.distributed.collectives import Collectives
from loraplex.distributed.link import Forget, Link, Loaded, Mix, Place, Start, Step
from loraplex.loading.checkpoint import Checkpoint
from loraplex.runner.model_runner import ModelRunner
from loraplex.runner.rank import load_rank
from loraplex.runtime.errors import LoraplexError, as_loraplex_error


def main() -> None:
    # A signal to the whole process group is the first rank's to act on.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    steps, adapters = (Link(socket.socket(fileno=int(descriptor))) for descriptor in sys.argv[1:])
    held: dict[int, Any] = {}  # by key
    threading.Thread(target=_receive_shards, args=(adapters, held), daemon=True).start()
    try:
        _follow(_load(steps), steps, held)
    except Exception as error:
        if not isinstance(error, LoraplexError | ConnectionError):
            traceback.print_exc()
        with contextlib.suppress(OSError):
            steps.send(as_loraplex_error(error))
    os._exit(1)  # a process group's destructor may wait for the other ranks


def _load(steps: Link) -> ModelRunner:
    start: Start = steps.receive()

    def wait() -> contextlib.nullcontext[None]:
        steps.send(None)
        steps.receive()
        return contextlib.nullcontext()

    group = Collectives(start.plan, start.rendezvous, wait)
    checkpoint = Checkpoint(Path(os.fsdecode(start.folder)), start.plan.spec)
    runner = ModelRunner(load_rank(start.plan, checkpoint, group))
    group.meet()
    steps.send(Loaded(runner.num_pages, *runner.describe()))
    runner.warm_up(_ignore)
    return runner


def _follow(runner: ModelRunner, steps: Link, held: dict[int, Any]) -> None:
    while True:
        for message in steps.receive():
            match message:
                case Place(key, shard, pages):
                    held[key] = runner.place(held[shard], pages)
                case Mix(key, terms):
                    held[key] = runner.mix_adapters(
                        [(held[part], weight) for part, weight in terms]
                    )
                case Forget(key):
                    del held[key]
                case Step():
                    _run(runner, message, held)


def _run(runner: ModelRunner, step: Step, held: dict[int, Any]) -> None:
    runs = [
        run._replace(
            adapter=None if adapter is None else held[adapter],
            state=None if state is None else held.setdefault(state, {}),
        )
        for run, adapter, state in zip(step.runs, step.adapters, step.states, strict=True)
    ]
    runner.run(runs, step.groups, _ignore)


def _receive_shards(adapters: Link, held: dict[int, Any]) -> None:
    """Also ends the process when the first rank is gone, whatever the main thread is stuck in."""
    try:
        while True:
            held.update([adapters.receive()])
            adapters.send(None)
    except Exception as error:
        if not isinstance(error, ConnectionError):
            traceback.print_exc()
        os._exit(1)


def _ignore(*_: object) -> None:
    """Only the first rank's logits mean anything."""


if __name__ == "__main__":
    main()
