"""Makes sure that no child outlives `serve`, even if that is killed."""

import ctypes
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1


def dying_with_parent(number: int) -> Callable[[], object]:
    """For Popen's `preexec_fn`. The child gets that signal when the starting thread ends."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, number)
