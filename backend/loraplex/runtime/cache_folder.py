"""Where Loraplex keeps what it can make again, such as compiled kernels."""

import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path


@cache
def cache_root() -> Path:
    """~/.cache/loraplex, or a fresh private folder where the home cannot be written."""
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "loraplex")
        root.mkdir(parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            return root
    except (OSError, RuntimeError):
        pass
    return Path(tempfile.mkdtemp(prefix="loraplex-cache-"))


def start_compiling() -> "subprocess.Popen[bytes]":
    """Starts the process that compiles the CPU kernels into the cache."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command, quiet = [sys.executable, "-P", "-m", "loraplex.kernels.cpu"], subprocess.DEVNULL
    return subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet)
