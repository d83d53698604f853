"""Whether the machine has a GPU, whatever torch or Triton make of it. Imports no torch."""

import os
from pathlib import Path

DEVICE_FOLDER = Path("/dev")


def present_gpu() -> Path | None:
    """A device file, unless there is none or the user has hidden every GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    return min(DEVICE_FOLDER.glob("nvidia[0-9]*"), default=None)
