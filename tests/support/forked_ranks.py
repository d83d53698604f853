"""Ranks that are forked from a process which has already imported torch and Numba.

Each is a real process that runs the real worker. Only the seconds of imports are saved.
"""

import multiprocessing
import os
import socket
import sys
import threading

import psutil
from numba.core.registry import cpu_target

from loraplex.distributed import worker

cpu_target.target_context.refresh()  # the imports that Numba leaves until a kernel's first call

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])


class ForkedRank:
    """As much of `subprocess.Popen` as the first rank uses."""

    def __init__(self, command, *, env, stdin, pass_fds):
        assert command[-3:] == [worker.__name__, *map(str, pass_fds)]
        links = [socket.socket(fileno=os.dup(descriptor)) for descriptor in pass_fds]
        self._process = _CONTEXT.Process(target=_work, args=(links, env), daemon=True)
        self._process.start()
        for link in links:
            link.close()
        self._waiting = threading.Lock()
        self.pid, self.kill = self._process.pid, self._process.kill

    def wait(self):
        with self._waiting:  # the status can be read only once
            self._process.join()
            return self._process.exitcode


def _work(links, env):
    os.environ.update(env)
    sys.argv[1:] = [str(link.detach()) for link in links]
    worker.main()


def running_ranks():
    """This process's workers, forked or not."""
    found = []
    for child in psutil.Process().children():
        if worker.__name__ in child.cmdline():
            found.append(child)
        elif "multiprocessing.forkserver" in "".join(child.cmdline()):
            found += child.children()
    return found
