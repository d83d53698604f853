"""Prepares a process that holds an instance or an engine."""

import contextlib
import gc
import locale
import logging
import sys
from collections.abc import Iterator

from loraplex.serving.contract import LOG_PREFIX

# A step lets go of the GIL dozens of times. Each time, a worker that is busy in Python keeps it for
# this long, and the default is 5 ms.
_SWITCH_SECONDS = 0.0002


def set_up(model: str) -> None:
    # The stub leaves the locale at C, under which libraries would read text files as ASCII.
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    handler, log = logging.StreamHandler(), logging.getLogger("loraplex")
    line = f"{LOG_PREFIX}%(levelname)s %(model)s[%(process)d] %(message)s"
    handler.setFormatter(logging.Formatter(line, defaults={"model": model}))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """The collector would take a quarter of the imports' time, and find little."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def begin_serving() -> None:
    # Otherwise each full collection walks all of torch and transformers, stalling every stream.
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(_SWITCH_SECONDS)
