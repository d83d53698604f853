"""What the loop keeps for a request, from its arrival to its end."""

import time
from dataclasses import dataclass, field

from loraplex.adapters.cache.leases import Lease
from loraplex.engine.computation import Computation
from loraplex.engine.mailboxes import Mailbox
from loraplex.engine.stats import Ended
from loraplex.inputs.prepared import PreparedRequest
from loraplex.inputs.request import Request
from loraplex.scheduling.fairness import Tenant


@dataclass(eq=False)
class RequestState:
    request: Request
    adapter_name: str
    tenant: Tenant
    timeout: float
    mailbox: Mailbox
    arrival: float = field(default_factory=time.monotonic)
    first_token: float | None = None
    lease: Lease = field(default_factory=Lease)
    prepared: PreparedRequest = field(init=False, repr=False)  # set before it enters the backlog
    samples: list[Computation] = field(default_factory=list)  # made as it leaves the backlog
    num_scheduled: int = 0  # the samples that have left
    num_finished: int = 0
    is_long: bool = False  # it has outgrown the usual answer

    @property
    def deadline(self) -> float:
        return self.arrival + self.timeout

    def ended(self, outcome: str) -> Ended:
        now, counts = time.monotonic(), [sample.num_generated for sample in self.samples]
        if not self.samples:
            return Ended(None, outcome, 0, 0, 0, None, None, now - self.arrival)
        first, gap = self.first_token, None
        if first is not None and max(counts) > 1:
            gap = (now - first) / (max(counts) - 1)
        prepared, cached = self.samples[0].prepared, self.samples[0].sequence.num_cached
        return Ended(
            adapters=prepared.adapter_names,
            outcome=outcome,
            prompt_tokens=0 if cached is None else prepared.num_input_tokens,
            cached_tokens=self.samples[0].num_cached,
            output_tokens=sum(counts),
            first_token=first and first - self.arrival,
            between_tokens=gap,
            total=now - self.arrival,
        )
