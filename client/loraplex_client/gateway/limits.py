"""Holds each tenant to its limits. They count for one gateway, from its start."""

import math
import time
from collections.abc import Callable

from fastapi import HTTPException

from loraplex_client.gateway.tenants import Limits


class _Rate:
    """A leaky bucket. What was spent drains at the limit's rate, so a minute's worth may burst."""

    def __init__(self, now: float) -> None:
        self.spent, self._drained = 0.0, now

    def drain(self, limit: int | None, now: float) -> None:
        self.spent = max(0, self.spent - (now - self._drained) * limit / 60) if limit else 0
        self._drained = now


class Allowance:
    """One tenant's. Tokens are counted as they are made, so a long answer can leave a debt."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._limits, self._num_open = clock, Limits(), 0
        self._rates = {"requests": _Rate(clock()), "tokens": _Rate(clock())}

    def enter(self, limits: Limits) -> None:
        """Raises 429, or else counts the request as open until `leave`."""
        self._limits = limits
        for unit, rate, limit in self._limited():
            if (short := rate.spent + 1 - limit) > 0:
                raise _refusal(f"{limit} {unit} a minute ({unit}_per_minute)", 60 * short / limit)
        if limits.max_open_requests and self._num_open >= limits.max_open_requests:
            raise _refusal(f"{limits.max_open_requests} open requests (max_open_requests)", 1)
        self._rates["requests"].spent += 1
        self._num_open += 1

    def spend(self, tokens: int) -> None:
        rate = self._rates["tokens"]
        rate.drain(self._limits.tokens_per_minute, self._clock())
        rate.spent += tokens

    def leave(self) -> None:
        self._num_open -= 1

    def headers(self) -> dict[str, str]:
        found = {}
        for unit, rate, limit in self._limited():
            found[f"x-ratelimit-limit-{unit}"] = str(limit)
            found[f"x-ratelimit-remaining-{unit}"] = str(max(0, int(limit - rate.spent)))
            found[f"x-ratelimit-reset-{unit}"] = f"{round(60 * rate.spent / limit, 3):g}s"
        return found

    def _limited(self) -> list[tuple[str, _Rate, int]]:
        now, found = self._clock(), []
        for (unit, rate), limit in zip(self._rates.items(), self._limits, strict=False):
            rate.drain(limit, now)
            found += [(unit, rate, limit)] if limit else []
        return found


def _refusal(limit: str, seconds: float) -> HTTPException:
    wait = max(1, math.ceil(seconds))
    message = f"this tenant has reached its limit of {limit}. Try again in {wait} s"
    return HTTPException(429, message, {"retry-after": str(wait)})
