"""The class that Triton's Python backend looks for."""

import contextlib
import locale
import logging
from typing import Any

from loraplex.errors import LoraplexError
from loraplex.serving.contract import LOG_PREFIX
from loraplex.serving.placement import read_placement


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        # The stub leaves the locale at C, under which libraries would read text files as ASCII.
        with contextlib.suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
        log = logging.getLogger("loraplex")
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(f"{LOG_PREFIX}%(levelname)s %(message)s"))
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)
        try:
            placement = read_placement(args)
            log.info("importing torch")
            # Not at the top: Triton also imports this file in a process that only reads configs.
            from loraplex.serving.instance import Instance

            self._instance = Instance(placement)
        except LoraplexError as error:
            log.critical("%s", error)
            raise

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._instance.accept(request)

    def is_ready(self) -> bool:
        """Triton 2.67 and later ask this for the model's readiness."""
        return self._instance.is_alive

    def finalize(self) -> None:
        self._instance.close()
