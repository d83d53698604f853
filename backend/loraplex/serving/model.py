"""The class that Triton's Python backend looks for."""

import contextlib
import gc
import locale
import logging
from typing import Any

from loraplex.runtime.errors import LoraplexError, shortage_remedy
from loraplex.serving.contract import LOADED, LOG_PREFIX, UNLOADING
from loraplex.serving.placement import read_placement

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
        try:
            log.info("importing torch")
            gc.disable()  # it would take a quarter of the imports' time, and find little
            # Not at the top: Triton also imports this file in a process that only reads configs.
            import torch

            from loraplex.serving.instance import Instance

            gc.freeze()
            gc.enable()
            self._instance = Instance(read_placement(args, torch.cuda.device_count()))
        except LoraplexError as error:
            log.critical("%s", error)
            raise
        except Exception as error:
            if remedy := shortage_remedy(error):
                log.critical("%s", remedy)
            raise
        log.info(LOADED)

    def execute(self, requests: list[Any]) -> None:
        self._instance.execute(requests)

    def is_ready(self) -> bool:
        """Triton 2.67 and later ask this for the model's readiness."""
        return self._instance.is_ready

    def finalize(self) -> None:
        log.info(UNLOADING)
        self._instance.close()
