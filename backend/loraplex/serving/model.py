"""The class that Triton's Python backend looks for."""

import contextlib
import gc
import locale
import logging
import os
from typing import Any

from loraplex.runtime.errors import LoraplexError, shortage_remedy
from loraplex.runtime.status import SUPERVISED, InstanceStatus, State
from loraplex.serving.contract import LOADED, LOG_PREFIX, UNLOADING
from loraplex.serving.placement import generation_of, read_placement

log = logging.getLogger("loraplex")


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        # The stub leaves the locale at C, under which libraries would read text files as ASCII.
        with contextlib.suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
        handler = logging.StreamHandler()
        line = f"{LOG_PREFIX}%(levelname)s %(model)s[%(process)d] %(message)s"
        handler.setFormatter(logging.Formatter(line, defaults={"model": args["model_name"]}))
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)
        status = None
        try:
            status = InstanceStatus.create(args["model_name"], generation_of(args))
            log.info("importing torch")
            gc.disable()  # it would take a quarter of the imports' time, and find little
            # Not at the top: Triton also imports this file in a process that only reads configs.
            import torch

            from loraplex.serving.instance import Instance

            gc.freeze()
            gc.enable()
            self._instance = Instance(read_placement(args, torch.cuda.device_count()), status)
        except Exception as error:
            _report_failed_load(error, status)
            raise
        status.set_ready()
        log.info(LOADED)

    def execute(self, requests: list[Any]) -> None:
        self._instance.execute(requests)

    def is_ready(self) -> bool:
        """Triton 2.67 and later ask this for the model's readiness."""
        return self._instance.is_ready

    def finalize(self) -> None:
        log.info(UNLOADING)
        self._instance.close()


def _report_failed_load(error: Exception, status: InstanceStatus | None) -> None:
    """An error with no known remedy is left to Triton, which logs its traceback."""
    reason = str(error) if isinstance(error, LoraplexError) else shortage_remedy(error)
    if reason and status and SUPERVISED in os.environ:
        status.set_failed(State.LOAD_FAILED, reason)
        return
    if reason:
        log.critical("%s", reason)
    if status:
        status.remove()
