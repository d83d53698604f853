"""PreparedRequest requests that wait for their samples to be made, which bounds the memory of those."""

from collections import OrderedDict

from loraplex.engine.intake import MAX_SCORES, count_scores
from loraplex.engine.request_state import RequestState
from loraplex.scheduling.fairness import Tenant

# This many tenants may each hold their limit. More split it.
_WHOLE_LIMITS = 4
# Few answers with no max_tokens are longer, so scores are reserved for only so many at first.
_USUAL_TOKENS = 512


class _Quota:
    """A tenant that holds nothing may always take, so every request runs in the end."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_tenant: dict[Tenant, int] = {}
        self._by_job: dict[RequestState, int] = {}

    def has_room(self, job: RequestState, amount: int) -> bool:
        """For that amount in place of what the job holds."""
        others = self._by_tenant.get(job.tenant, 0) - self._by_job.get(job, 0)
        limit = self._limit * _WHOLE_LIMITS / max(_WHOLE_LIMITS, len(self._by_tenant))
        return not (amount and others) or others + amount <= limit

    def set(self, job: RequestState, amount: int) -> None:
        if total := self._by_tenant.pop(job.tenant, 0) - self._by_job.pop(job, 0) + amount:
            self._by_tenant[job.tenant] = total
        if amount:
            self._by_job[job] = amount


class Backlog:
    """First come, first served within a tenant. A plain request, of one sample, takes no quota."""

    def __init__(self, max_samples: int) -> None:
        self._queues: dict[Tenant, OrderedDict[RequestState, None]] = {}
        self._samples, self._scores = _Quota(max_samples), _Quota(MAX_SCORES)

    def tenants(self) -> list[Tenant]:
        return list(self._queues)

    def add(self, job: RequestState, *, first: bool = False) -> None:
        queue = self._queues.setdefault(job.tenant, OrderedDict())
        queue[job] = None
        queue.move_to_end(job, last=not first)

    def next_sample(self, tenant: Tenant) -> tuple[RequestState, int] | None:
        """The job and index of the sample to schedule next, if the tenant has room for it."""
        if (job := next(iter(self._queues.get(tenant, ())), None)) is None:
            return None
        index, count = job.num_scheduled, job.prepared.params.n
        if index == 0 and not self._reserve(job):
            return None
        job.num_scheduled += 1
        if job.num_scheduled == count:
            self._dequeue(job)
        return job, index

    def takes_back(self, job: RequestState, num_generated: int) -> bool:
        """Call it for each new token. If so, take the job's samples out of the scheduler: it has
        outgrown the scores that it reserved, and waits here for the rest."""
        if num_generated < _USUAL_TOKENS or job.is_long or not _is_open_ended(job):
            return False
        job.is_long = True
        if self._reserve(job):
            return False
        self.remove(job)
        job.num_scheduled = 0
        ahead = next(iter(self._queues.get(job.tenant, ())), None)
        self.add(job, first=True)
        if ahead and ahead.num_scheduled:  # it holds quota, which this one may be waiting for
            self.add(ahead, first=True)
        return True

    def remove(self, job: RequestState) -> None:
        self._dequeue(job)
        self._samples.set(job, 0)
        self._scores.set(job, 0)

    def _reserve(self, job: RequestState) -> bool:
        wanted = ((self._samples, job.prepared.params.n - 1), (self._scores, _scores_held(job)))
        if not all(quota.has_room(job, amount) for quota, amount in wanted):
            return False
        for quota, amount in wanted:
            quota.set(job, amount)
        return True

    def _dequeue(self, job: RequestState) -> None:
        if (queue := self._queues.get(job.tenant)) and job in queue:
            del queue[job]
            if not queue:
                del self._queues[job.tenant]


def _is_open_ended(job: RequestState) -> bool:
    return job.prepared.params.fill_context and job.request.sampling.get("max_tokens") is None


def _scores_held(job: RequestState) -> int:
    """The most at one time. A stream's leave with each token."""
    params = job.prepared.params
    tokens = 0 if job.request.stream else params.max_tokens or 0
    if _is_open_ended(job) and not job.is_long:
        tokens = min(tokens, _USUAL_TOKENS)
    return count_scores(params, len(job.prepared.prompt), tokens)
