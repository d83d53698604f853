"""Prepared requests wait here until their tenant has quota for their samples and scores."""

from collections import OrderedDict

from loraplex.engine.request_state import RequestState
from loraplex.inputs.checks import MAX_SCORES, count_scores
from loraplex.scheduling.fairness import Tenant

# Up to this many tenants get the full limit each. With more tenants, they share that total.
_WHOLE_LIMITS = 4
# Few answers with no max_tokens are longer, so scores are reserved for only so many at first.
_USUAL_TOKENS = 512


class _Quota:
    """A tenant that holds nothing may always take, so every request runs in the end."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_tenant: dict[Tenant, int] = {}
        self._by_request: dict[RequestState, int] = {}

    def has_room(self, state: RequestState, amount: int) -> bool:
        """Whether there is room for that amount, in place of what the request holds."""
        others = self._by_tenant.get(state.tenant, 0) - self._by_request.get(state, 0)
        limit = self._limit * _WHOLE_LIMITS / max(_WHOLE_LIMITS, len(self._by_tenant))
        return not (amount and others) or others + amount <= limit

    def set(self, state: RequestState, amount: int) -> None:
        if total := self._by_tenant.pop(state.tenant, 0) - self._by_request.pop(state, 0) + amount:
            self._by_tenant[state.tenant] = total
        if amount:
            self._by_request[state] = amount


class Backlog:
    """First come, first served within a tenant. A plain request, of one sample, takes no quota."""

    def __init__(self, max_samples: int) -> None:
        self._queues: dict[Tenant, OrderedDict[RequestState, None]] = {}
        self._samples, self._scores = _Quota(max_samples), _Quota(MAX_SCORES)

    def tenants(self) -> list[Tenant]:
        return list(self._queues)

    def add(self, state: RequestState, *, first: bool = False) -> None:
        queue = self._queues.setdefault(state.tenant, OrderedDict())
        queue[state] = None
        queue.move_to_end(state, last=not first)

    def next_sample(self, tenant: Tenant) -> tuple[RequestState, int] | None:
        """The request and index of the sample to schedule next, if the tenant has room for it."""
        if (state := next(iter(self._queues.get(tenant, ())), None)) is None:
            return None
        index, count = state.num_scheduled, state.prepared.params.n
        if index == 0 and not self._reserve(state):
            return None
        state.num_scheduled += 1
        if state.num_scheduled == count:
            self._dequeue(state)
        return state, index

    def takes_back(self, state: RequestState, num_generated: int) -> bool:
        """Call it for each new token. True means that the request has outgrown the scores that it
        reserved and now waits here for more, so take its samples out of the scheduler."""
        if num_generated < _USUAL_TOKENS or state.is_long or not _is_open_ended(state):
            return False
        state.is_long = True
        if self._reserve(state):
            return False
        self.remove(state)
        state.num_scheduled = 0
        ahead = next(iter(self._queues.get(state.tenant, ())), None)
        self.add(state, first=True)
        if ahead and ahead.num_scheduled:  # it holds quota, which this one may be waiting for
            self.add(ahead, first=True)
        return True

    def remove(self, state: RequestState) -> None:
        self._dequeue(state)
        self._samples.set(state, 0)
        self._scores.set(state, 0)

    def _reserve(self, state: RequestState) -> bool:
        wanted = ((self._samples, state.prepared.params.n - 1), (self._scores, _scores_held(state)))
        if not all(quota.has_room(state, amount) for quota, amount in wanted):
            return False
        for quota, amount in wanted:
            quota.set(state, amount)
        return True

    def _dequeue(self, state: RequestState) -> None:
        if (queue := self._queues.get(state.tenant)) and state in queue:
            del queue[state]
            if not queue:
                del self._queues[state.tenant]


def _is_open_ended(state: RequestState) -> bool:
    return state.prepared.params.fill_context and state.request.sampling.get("max_tokens") is None


def _scores_held(state: RequestState) -> int:
    """The most log-probabilities that it holds at once. A stream holds only its prompt's."""
    params = state.prepared.params
    tokens = 0 if state.request.stream else params.max_tokens or 0
    if _is_open_ended(state) and not state.is_long:
        tokens = min(tokens, _USUAL_TOKENS)
    return count_scores(params, len(state.prepared.prompt), tokens)
