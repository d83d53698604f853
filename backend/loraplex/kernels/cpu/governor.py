"""Keeps the number of threads at the number of cores that the engine really gets."""

import math
import time
from collections.abc import Callable

# Seconds of computing that each decision rests on. A burst of arrivals is shorter.
_WINDOW = 0.3
# A thread that has half a core is worse than none: whenever it is put aside with a task in hand,
# the others wait. Waking the threads loses a little of each one's time too.
_LOST_CORES, _LOST_BY_EACH = 0.35, 0.025
# Even so, two threads beat one until they lose this much. Sending 32 streams takes up to 0.45.
_LEAST_LOSS = 0.5
# Seconds until every thread is tried again. The pause doubles while the cores stay taken.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 4.0


class ThreadGovernor:
    """Gives up threads while other work holds their cores, and takes them back afterwards."""

    def __init__(self, most: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.threads = self._most = most
        self._clock = clock
        self._seconds = self._lost_seconds = 0.0
        self._pause, self._retry_at = _FIRST_PAUSE, 0.0

    def record(self, threads: int, seconds: float, cpu_seconds: float) -> None:
        """So many threads, none of which sleeps, ran for `seconds` and got `cpu_seconds` in all."""
        self._seconds += seconds
        self._lost_seconds += threads * seconds - cpu_seconds
        if self.threads < self._most and self._clock() >= self._retry_at:
            self.threads = self._most
        elif self._seconds >= _WINDOW:
            self._decide(self._lost_seconds / self._seconds)
        else:
            return
        self._seconds = self._lost_seconds = 0.0

    def _decide(self, lost_cores: float) -> None:
        excess = lost_cores - max(_LEAST_LOSS, _LOST_CORES + _LOST_BY_EACH * self.threads)
        if self.threads == self._most:
            self._retry_at = self._clock() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE) if excess > 0 else _FIRST_PAUSE
        if excess > 0:
            self.threads = max(1, self.threads - math.ceil(excess))
