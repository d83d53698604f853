"""The waiting sequences, in the order that gives each tenant its share of the tokens.

It is a virtual token counter, as in S-LoRA's fair scheduler: the tenant that has been served the
fewest tokens for its weight goes next, and one that had nothing waiting has saved up no credit.
Nor does one run up a debt while nothing waits, or lose one by leaving and coming back.
"""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

_MAX_DEPARTED = 4096


class Tenant(NamedTuple):
    name: str = ""
    weight: float = 1.0


class Owned(Protocol):
    tenant: Tenant
    lane: str


S = TypeVar("S", bound=Owned)


class FairQueue(Generic[S]):
    def __init__(self) -> None:
        self._queues: dict[Tenant, OrderedDict[str, OrderedDict[S, None]]] = {}  # by lane
        # Each waiting tenant's count and ticket. Counts only grow, so an entry is brought up to
        # date when it reaches the top. One whose ticket is no longer the tenant's is dropped there.
        self._heap: list[tuple[float, int, Tenant]] = []
        self._tickets: dict[Tenant, int] = {}
        self._ticket_numbers = itertools.count()
        self._members = Counter[Tenant]()  # waiting or not
        self._length = 0
        self._clock = 0.0  # the least count among the waiting, when it was last looked at
        self.served: dict[Tenant, float] = {}

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[S]:
        queues = (queue for lanes in self._queues.values() for queue in lanes.values())
        return (sequence for queue in queues for sequence in queue)

    @property
    def num_tenants(self) -> int:
        """With a sequence that is enrolled."""
        return len(self._members)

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
            self._heap.clear()
        if tenant not in self._queues:
            self.served[tenant] = max(self.served[tenant], self._clock)
            self._tickets[tenant] = next(self._ticket_numbers)
            heapq.heappush(self._heap, (self.served[tenant], self._tickets[tenant], tenant))
        lanes = self._queues.setdefault(tenant, OrderedDict())
        queue = lanes.setdefault(sequence.lane, OrderedDict())
        if first:
            lanes.move_to_end(sequence.lane, last=False)
        queue[sequence] = None
        queue.move_to_end(sequence, last=not first)
        self._length += 1

    def head(self, skip: Callable[[Tenant], bool] = lambda _: False) -> S | None:
        """The first sequence of the least served tenant, among those that are not to be skipped."""
        heap, skipped, head = self._heap, [], None
        while heap and head is None:
            served, ticket, tenant = heap[0]
            if self._tickets.get(tenant) != ticket:
                heapq.heappop(heap)
            elif served != self.served[tenant]:
                heapq.heapreplace(heap, (self.served[tenant], ticket, tenant))
            elif skip(tenant):
                skipped.append(heapq.heappop(heap))
            else:
                head = next(iter(next(iter(self._queues[tenant].values()))))
        for entry in skipped:
            heapq.heappush(heap, entry)
        return head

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
        self._queues[sequence.tenant].move_to_end(sequence.lane)
        self.remove(sequence)

    def remove(self, sequence: S) -> None:
        lanes = self._queues[sequence.tenant]
        del lanes[sequence.lane][sequence]
        self._length -= 1
        if not lanes[sequence.lane]:
            del lanes[sequence.lane]
        if not lanes:
            del self._queues[sequence.tenant], self._tickets[sequence.tenant]

    def charge(self, sequence: S, tokens: float) -> None:
        self.served[sequence.tenant] += tokens / sequence.tenant.weight


def may_displace(counts: Counter[Tenant], light: Tenant, heavy: Tenant, taken: int = 1) -> bool:
    """Whether `heavy` still has its share of the places after losing some, and `light` gaining one.
    Then the reverse cannot hold, so two tenants never take turns at displacing each other."""
    return (counts[heavy] - taken) / heavy.weight >= (counts[light] + 1) / light.weight
