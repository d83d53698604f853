"""The waiting sequences, in the order that gives each tenant its share of the tokens.

It is a virtual token counter, as in S-LoRA's fair scheduler: the tenant that has been served the
fewest tokens for its weight goes next, and one that had nothing waiting has saved up no credit.
Nor does one run up a debt while nothing waits, or lose one by leaving and coming back.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

_MAX_DEPARTED = 4096


class Tenant(NamedTuple):
    name: str = ""
    weight: float = 1.0


class Owned(Protocol):
    tenant: Tenant


S = TypeVar("S", bound=Owned)


class FairQueue(Generic[S]):
    def __init__(self) -> None:
        self._queues: dict[Tenant, OrderedDict[S, None]] = {}
        self._members = Counter[Tenant]()  # waiting or not
        self._length = 0
        self._clock = 0.0  # the least count among the waiting, when it was last looked at
        self.served: dict[Tenant, float] = {}

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[S]:
        return (sequence for queue in self._queues.values() for sequence in queue)

    def enrol(self, sequence: S) -> None:
        self._members[sequence.tenant] += 1
        self.served.setdefault(sequence.tenant, self._clock)

    def forget(self, sequence: S) -> None:
        """Call it for each one that was enrolled, once it is not waiting."""
        self._members[sequence.tenant] -= 1
        if not self._members[sequence.tenant]:
            del self._members[sequence.tenant]
        if not self._members:
            self.served.clear()

    def push(self, sequence: S, *, first: bool = False) -> None:
        tenant = sequence.tenant
        if not self._queues:
            self.served, self._clock = dict.fromkeys(self._members, 0.0), 0.0
        if tenant not in self._queues:
            self.served[tenant] = max(self.served[tenant], self._clock)
        queue = self._queues.setdefault(tenant, OrderedDict())
        queue[sequence] = None
        queue.move_to_end(sequence, last=not first)
        self._length += 1

    def head(self) -> S | None:
        if not self._queues:
            return None
        return next(iter(self._queues[min(self._queues, key=self.served.__getitem__)]))

    def tick(self) -> None:
        """Call it before a step's tokens are charged."""
        if head := self.head():
            self._clock = max(self._clock, self.served[head.tenant])
        if len(self.served) > len(self._members) + _MAX_DEPARTED:
            departed = sorted(self.served.keys() - self._members, key=self.served.__getitem__)
            for tenant in departed[: -_MAX_DEPARTED // 2]:
                del self.served[tenant]

    def admit(self, sequence: S) -> None:
        self._clock = max(self._clock, self.served[sequence.tenant])
        self.remove(sequence)

    def remove(self, sequence: S) -> None:
        del self._queues[sequence.tenant][sequence]
        self._length -= 1
        if not self._queues[sequence.tenant]:
            del self._queues[sequence.tenant]

    def charge(self, sequence: S, tokens: int) -> None:
        self.served[sequence.tenant] += tokens / sequence.tenant.weight


def may_displace(counts: Counter[Tenant], light: Tenant, heavy: Tenant, taken: int = 1) -> bool:
    """Whether `heavy` still has its share of the places after losing some, and `light` gaining one.
    Then the reverse cannot hold, so two tenants never take turns at displacing each other."""
    return (counts[heavy] - taken) / heavy.weight >= (counts[light] + 1) / light.weight
