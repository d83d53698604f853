"""How many threads the engine and its workers use."""

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from loraplex.runtime.cgroups import read_cgroup
from loraplex.runtime.settings import Settings


def count_threads(settings: Settings, sharers: int) -> int:
    return max(1, (settings.threads or int(count_cores() * settings.share)) // sharers)


def count_cores() -> int:
    """The cores that this process may use. More threads than that would spin against each other."""
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 2**16)
    quota = read_cgroup("cpu.max")
    return max(1, min(cores, quota[0] // quota[1])) if len(quota) == 2 else cores


def use_threads(count: int) -> None:
    """Sets how many threads torch uses for the calling thread's operations."""
    import torch

    # A thread's first call into torch overwrites its count, so make that call now.
    torch.get_num_threads()
    torch.set_num_threads(count)
    settle_torch_math()


@functools.cache
def settle_torch_math() -> None:
    """MKL picks a function's code on its first call. If several threads make that call at once,
    one may get code that is out by 1e-4 (pytorch#188792). One element takes one thread."""
    import torch

    for name in ("cos", "sin", "exp", "log", "tanh", "sqrt", "erf"):
        getattr(torch, name)(torch.ones(1))


def worker_pool(name: str, size: int) -> ThreadPoolExecutor:
    """Workers use one torch thread each.

    With more OpenMP threads than cores, the engine's threads sleep between kernels, which slows
    every step.
    """
    start = functools.partial(use_threads, 1) if "torch" in sys.modules else None
    return ThreadPoolExecutor(size, f"loraplex-{name}", start)
