"""Sums across ranks, by torch.distributed: NCCL between GPUs, else gloo.

The process group is an object of our own and never torch's global one, so that a program may
hold several engines, or use torch.distributed itself.
"""

import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from loraplex.layers.sharding import Group
from loraplex.runner.rank import RankPlan

# A last resort, since the first rank watches for a hang itself. An idle rank is in no collective.
_TIMEOUT = timedelta(minutes=10)


class Collectives(Group):
    def __init__(self, plan: RankPlan, rendezvous: str, wait: Callable[[], Any]) -> None:
        """`wait` returns once every rank has called `meet`, which may take longer than a
        rendezvous would wait. It gives the context to join the group in."""
        self._plan, self._rendezvous, self._wait = plan, rendezvous, wait
        self.size = len(plan.devices)
        # NCCL refuses two ranks on one GPU, which is how a machine with only one tests them.
        own_gpus = len(set(plan.devices)) == len(plan.devices)
        self.can_capture = self._nccl = plan.device.type == "cuda" and own_gpus
        self._backend: Any = None
        self._aborted = False
        self.last_sum = 0.0  # when one last began

    def meet(self) -> None:
        if self._backend is None:
            with self._wait():
                self._join()

    def _join(self) -> None:
        """The ranks meet through a private file, and talk on loopback."""
        rank, size = self._plan.shard.rank, self.size
        store = distributed.FileStore(self._rendezvous, size)
        store.set_timeout(_TIMEOUT)
        kind: Any = distributed.ProcessGroupNCCL if self._nccl else distributed.ProcessGroupGloo
        if self._nccl:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = kind.Options()
        else:
            options = kind._Options()
            options._devices = [kind.create_device(hostname="127.0.0.1")]
        options._timeout = _TIMEOUT
        self._backend = kind(store, rank, size, options)
        self.sum(torch.zeros(1, device=self._plan.device)).item()  # NCCL connects on first use

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        self._ready().allreduce([x]).wait()
        return x

    def sum_on_first(self, x: torch.Tensor) -> torch.Tensor:
        self._ready().reduce(x, 0).wait()
        return x

    def abort(self) -> None:
        """Frees a GPU that waits on a dead rank, which gloo notices by itself.

        Call it on a thread of its own: it returns only once no CUDA graph holds a sum.
        """
        self._aborted = True
        if self._nccl and self._backend is not None:
            self._backend.abort()

    def _ready(self) -> Any:
        if self._aborted:
            raise ConnectionAbortedError("the other ranks are gone")
        self.last_sum = time.monotonic()
        return self._backend
