"""Makes sure that no child outlives `serve`, even if that is killed."""

import ctypes
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

_PR_SET_PDEATHSIG = 1
# Its input closes only when this process ends.
_JANITOR = 'read -r _; kill -KILL "-$1"; sleep 1; rm -rf -- "$2"* "$3"'


def dying_with_parent() -> Callable[[], object]:
    """For Popen's `preexec_fn`. The child is killed when the starting thread ends."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def start_janitor(group: int, prefix: Path, folder: Path) -> subprocess.Popen[bytes]:
    """Unless it is killed first, it ends that process group when this process dies, and removes
    the files with that prefix, and the folder."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, "janitor", str(group), prefix, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
