"""The class that Triton's Python backend looks for."""

import logging
import os
from typing import Any

from loraplex.runtime.errors import LoraplexError, shortage_remedy
from loraplex.runtime.status import SUPERVISED, InstanceStatus, State
from loraplex.serving import process_setup
from loraplex.serving.contract import LOADED, UNLOADING
from loraplex.serving.placement import generation_of, read_placement

log = logging.getLogger("loraplex")


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        process_setup.set_up(args["model_name"])
        status = None
        try:
            status = InstanceStatus.create(args["model_name"], generation_of(args))
            # Not at the top: Triton also imports this file in a process that only reads configs.
            from loraplex.serving.instance import Instance

            self._instance = Instance(read_placement(args, _count_gpus(args)), status)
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


def _count_gpus(args: dict[str, str]) -> int:
    """Only an instance that chooses its own GPUs needs to know."""
    if args["model_instance_kind"] != "MODEL":
        return 0
    with process_setup.importing():
        import torch
    return torch.cuda.device_count()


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
