"""What one tenant may take of a step, with no model."""

from collections import Counter

import pytest

from loraplex.scheduling.fairness import FairQueue, Tenant
from loraplex.scheduling.pages import AdapterNeed
from loraplex.scheduling.scheduler import Sequence
from loraplex.scheduling.shares import Costs, Shares
from tests.support.scheduling import add, make, step

HEAVY, LIGHT = Tenant("heavy"), Tenant("light")
CPU = Costs(fixed_rows=16)


def sharing(costs=CPU, budget=256, **rules):
    return make(pages=100_000, budget=budget, shares=Shares(costs, budget), **rules)


def running(scheduler, count, tenant, *adapters, length=1):
    sequences = [add(scheduler, length, *adapters, tenant=tenant) for _ in range(count)]
    while any(len(sequence.token_ids) == length for sequence in sequences):
        step(scheduler)
    return sequences


def rows(scheduler, steps=1):
    counts = Counter()
    for _ in range(steps):
        for item in step(scheduler).items:
            counts[item.sequence.tenant] += item.end - item.start + len(item.draft)
    return counts


def surcharge(scheduler, tenant, *costs):
    for cost in costs:
        scheduler.shares.note_surcharge(tenant, cost)


def test_a_wide_tenant_takes_turns_only_while_another_is_there():
    scheduler = sharing()
    wide = running(scheduler, 128, HEAVY)
    assert rows(scheduler) == {HEAVY: 128}
    light = add(scheduler, 5, tenant=LIGHT)
    assert rows(scheduler) == {HEAVY: 64, LIGHT: 5}
    assert rows(scheduler, 9) == {HEAVY: 9 * 64, LIGHT: 9}
    assert len({len(sequence.token_ids) for sequence in wide}) == 1
    scheduler.remove(light)
    assert rows(scheduler) == {HEAVY: 128}


@pytest.mark.parametrize("num_tenants", [1, 2, 32])
def test_the_standard_workload_runs_as_with_no_shares(num_tenants):
    def batches(scheduler):
        for number in range(32):
            add(scheduler, 64, tenant=Tenant(str(number % num_tenants)))
        return [rows(scheduler).total() for _ in range(64)]

    shared, unbounded = batches(sharing(Costs(16, 2600, 700))), batches(make(100_000, 256))
    assert shared[-1] == 32
    assert num_tenants == 2 or shared == unbounded


@pytest.mark.parametrize(("own", "others"), [(96, [96]), (90, [1] * 100)])
def test_no_one_is_held_back_where_it_would_help_no_one(own, others):
    scheduler = sharing()
    running(scheduler, own, HEAVY)
    for number, count in enumerate(others):
        running(scheduler, count, Tenant(str(number)))
    assert rows(scheduler, 4)[HEAVY] == 4 * own


def test_a_gpus_wide_batch_is_left_whole():
    scheduler = sharing(Costs(fixed_rows=128), budget=4096)
    running(scheduler, 500, HEAVY)
    running(scheduler, 1, LIGHT)
    assert rows(scheduler) == {HEAVY: 500, LIGHT: 1}


def test_several_heavy_tenants_get_smaller_shares_and_a_weight_a_larger():
    scheduler, gold = sharing(budget=1024), Tenant("gold", 3)
    for tenant in (HEAVY, Tenant("second"), Tenant("third"), Tenant("fourth"), gold):
        running(scheduler, 128, tenant)
    running(scheduler, 1, LIGHT)
    counts = rows(scheduler)
    assert (counts[HEAVY], counts[gold]) == (32, 96)


@pytest.mark.parametrize(("extra", "in_40_steps"), [(7, 320), (63, 40), (639, 4)])
def test_costly_rows_get_fewer_turns_even_less_than_one_a_step(extra, in_40_steps):
    scheduler = sharing()
    running(scheduler, 32, HEAVY)
    running(scheduler, 1, LIGHT)
    surcharge(scheduler, HEAVY, extra, extra)
    assert rows(scheduler, 40) == {HEAVY: in_40_steps, LIGHT: 40}


def test_one_slow_step_costs_a_tenant_nothing():
    scheduler = sharing()
    running(scheduler, 32, HEAVY)
    running(scheduler, 1, LIGHT)
    surcharge(scheduler, HEAVY, 0, 10_000)
    assert rows(scheduler)[HEAVY] == 32


def test_tenants_that_are_all_in_debt_leave_no_step_empty():
    scheduler = sharing()
    for tenant in (HEAVY, LIGHT):
        running(scheduler, 2, tenant)
    for tenant in (HEAVY, LIGHT):
        surcharge(scheduler, tenant, 10**6, 10**6)
    assert rows(scheduler, 10) == {HEAVY: 10, LIGHT: 10}


def test_alone_a_step_is_still_short_enough_for_a_newcomer():
    scheduler = sharing()
    running(scheduler, 128, HEAVY)
    surcharge(scheduler, HEAVY, 31, 31)
    assert rows(scheduler) == {HEAVY: 16}


def test_long_contexts_and_large_adapters_cost_more():
    far = sharing(Costs(16, attention_span=100))
    running(far, 32, HEAVY, length=300)
    large = sharing(Costs(16, adapter_pages=10))
    running(large, 32, HEAVY, AdapterNeed("large", 30))
    for scheduler in (far, large):
        running(scheduler, 1, LIGHT)
        assert rows(scheduler)[HEAVY] in (15, 16)


@pytest.mark.parametrize(
    ("fields", "rules", "tokens"),
    [({}, {}, 64), ({"num_scored": 9000}, {}, 4), ({}, {"prefill_share": 1}, 255)],
    ids=["plain", "scored", "operator's pace"],
)
def test_a_flood_of_long_prompts_is_bounded_and_holds_no_newcomer_back(fields, rules, tokens):
    scheduler = sharing(**rules)
    running(scheduler, 1, LIGHT)
    surcharge(scheduler, HEAVY, 15, 15)
    for _ in range(20):
        add(scheduler, 9000, tenant=HEAVY, **fields)
    assert rows(scheduler) == {HEAVY: tokens, LIGHT: 1}
    add(scheduler, 9, tenant=Tenant("new"))
    assert rows(scheduler)[Tenant("new")] == 9


def test_a_throttled_tenant_still_starts_its_own_prompts():
    scheduler = sharing()
    running(scheduler, 128, HEAVY)
    running(scheduler, 1, LIGHT)
    late = add(scheduler, 9, tenant=HEAVY)
    step(scheduler)
    assert len(late.token_ids) == 10


def test_drafts_stay_within_the_share():
    scheduler = sharing()
    for sequence in running(scheduler, 32, HEAVY):
        sequence.draft = [0] * 4
    running(scheduler, 1, LIGHT)
    assert rows(scheduler)[HEAVY] == 64


def test_admitting_ten_times_the_tenants_takes_ten_times_the_look_ups():
    def look_ups(count):
        class Counting(Tenant):
            calls = 0

            def __hash__(self):
                Counting.calls += 1
                return hash(self.name)

        queue = FairQueue()
        for number in range(count):
            queue.enrol(sequence := Sequence([0], tenant=Counting(str(number))))
            queue.push(sequence)
        while head := queue.head():
            queue.admit(head)
        return Counting.calls

    assert look_ups(2000) <= 11 * look_ups(200)
