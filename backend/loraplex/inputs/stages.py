"""Runs an `async def` function whose parts belong on different threads. It needs no event loop.

At each `await`, the function's thread is freed. The function goes on, on whichever thread calls it
back. So a request that waits, as for its adapter to be read, holds no worker.
"""

import types
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


@types.coroutine
def called_back(start: Callable[[Callable[..., None]], None]) -> Generator[Any, Any, Any]:
    """Await it to call `start` with a callback. The callback's argument, if any, is the result."""
    return (yield start)


def run_stages(
    stages: Coroutine[Any, Any, T],
    report: Callable[[T | Exception], None],
    is_wanted: Callable[[], bool],
    value: Any = None,
) -> None:
    """Runs `stages` up to its next `await`. At its end, `report` gets its result or its error.

    Once `is_wanted` is false, the function is dropped at its next `await`, with no report.
    """
    if not is_wanted():
        stages.close()
        return
    try:
        start = stages.send(value)
    except StopIteration as done:
        report(done.value)
    except Exception as error:
        report(error)
    else:
        start(partial(run_stages, stages, report, is_wanted))
