"""How much of a step one tenant may take, so that its work slows the others by a bounded factor.

Cost is counted in plain rows: greedy tokens near the start of a sequence.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from loraplex.scheduling.fairness import Tenant

# These are multiples of a step's fixed cost. Beside others a tenant gets the first, so that a fifth
# of its time goes to that cost. Alone it gets the second, which bounds a newcomer's wait for the
# step in progress and loses 3%.
_SHARE, _SHARE_ALONE = 4, 32
# More tenants than this that want over their share split that many shares, down to a half each.
_WHOLE_SHARES = 2
_MAX_SURCHARGES = 4096


@dataclass(frozen=True)
class Costs:
    """What can be known of a row's cost before it runs. The defaults bound no one."""

    fixed_rows: float = math.inf  # a step with no rows, which still reads all the weights
    attention_span: float = math.inf  # attending to this many positions costs a row
    adapter_pages: float = math.inf  # passing through an adapter this large costs a row

    def row(self, position: int, adapter_pages: int) -> float:
        return 1 + position / self.attention_span + adapter_pages // self.adapter_pages


class Ledger:
    """What each tenant has spent. A row that overshoots the share is paid off in later steps."""

    def __init__(self) -> None:
        self._share = math.inf
        self._spent: defaultdict[Tenant, float] = defaultdict(float)
        self._cut: set[Tenant] = set()  # they wanted more than their share in this step

    def begin_step(self, share: float, least: float = 0) -> None:
        debts = {t: debt for t in self._spent if (debt := -self._left(t)) > 0}
        split = max(0.5, _WHOLE_SHARES / max(_WHOLE_SHARES, len(self._cut)))
        self._share = max(share * split, least)
        self._spent, self._cut = defaultdict(float, debts), set()

    def is_spent(self, tenant: Tenant) -> bool:
        return self._left(tenant) <= 0

    def is_in_debt(self, tenant: Tenant) -> bool:
        """Whether it has spent the next step's share too."""
        return self._spent.get(tenant, 0) >= 2 * self._share * max(1, tenant.weight)

    def take(self, tenant: Tenant, count: int, each: float) -> int:
        """Charges for as many of those rows as the share has room to begin."""
        taken = math.ceil(max(0, min(count, self._left(tenant) / each)))
        self._spent[tenant] += taken * each
        if taken < count:
            self._cut.add(tenant)
        return taken

    def charge(self, tenant: Tenant, cost: float) -> None:
        self._spent[tenant] += cost

    def forgive(self) -> bool:
        """Returns whether anyone had spent anything."""
        had_debts = any(self._spent.values())
        self._spent.clear()
        return had_debts

    def _left(self, tenant: Tenant) -> float:
        return self._share * max(1, tenant.weight) - self._spent.get(tenant, 0)


class Shares:
    """A tenant has one share for its decodes and one for its prompts, so neither starves."""

    def __init__(self, costs: Costs = Costs(), max_batch_tokens: int = 0) -> None:
        self.costs = costs
        self.decodes, self.prompts = Ledger(), Ledger()
        self._share = _SHARE * costs.fixed_rows
        self._share_alone = max(_SHARE_ALONE * costs.fixed_rows, 2 * max_batch_tokens)
        self._measured: OrderedDict[Tenant, tuple[float, float]] = OrderedDict()  # the last two

    def surcharge(self, tenant: Tenant) -> float:
        """What sampling, scoring and reading a token have lately added to that tenant's rows.

        It is the lesser of two steps' figures, so that one pause of the process counts for nothing.
        """
        return min(self._measured.get(tenant, (0, 0)))

    def note_surcharge(self, tenant: Tenant, cost: float) -> None:
        _, last = self._measured.pop(tenant, (0, 0))
        if cost or last:
            self._measured[tenant] = (last, cost)
        if len(self._measured) > _MAX_SURCHARGES:
            self._measured.popitem(last=False)

    def begin_step(self, decodes: Iterable[tuple[Tenant, float]], num_tenants: int) -> None:
        """`decodes` are the costs of all that could run. Some tenants may have none."""
        if num_tenants < 2:
            for ledger in (self.decodes, self.prompts):
                ledger.forgive()
                ledger.begin_step(self._share_alone, self._share_alone)
            return
        demands: defaultdict[Tenant, float] = defaultdict(float)
        for tenant, cost in decodes:
            demands[tenant] += cost
        # Holding a tenant back helps only those that ask for far less, and only while the step
        # would be short without it.
        lightest = min(demands.values()) if len(demands) == num_tenants else 0
        modest = sum(demand for demand in demands.values() if demand <= self._share)
        self.decodes.begin_step(self._share, min(max(2 * lightest, modest), self._share_alone))
        self.prompts.begin_step(self._share, min(modest, self._share_alone))

    def forgive(self) -> bool:
        return self.decodes.forgive() | self.prompts.forgive()
