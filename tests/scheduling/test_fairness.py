"""Tenants' shares under contention, with no model."""

import threading
from collections import Counter

import pytest

from loraplex import Request, UnavailableError
from loraplex.engine.queue_limiter import QueueLimiter
from loraplex.inputs.workers import FairWorkers
from loraplex.scheduling.fairness import Tenant
from tests.support.scheduling import add, make, spans, step

FLOODER, OTHER = Tenant("flooder"), Tenant("other")


def serve(scheduler, steps, length=24):
    """Each tenant's tokens. A sequence ends at that length."""
    served = Counter()
    for _ in range(steps):
        for item in step(scheduler).items:
            served[item.sequence.tenant] += item.end - item.start
            if len(item.sequence.token_ids) >= length:
                scheduler.remove(item.sequence)
    return served


@pytest.mark.parametrize("weight", [1, 3, 0.5])
@pytest.mark.parametrize("limits", [{"pages": 40}, {"budget": 8}, {"max_running": 5}], ids=str)
def test_tokens_are_shared_by_weight_whatever_the_queues_and_prompts(weight, limits):
    scheduler, light = make(**{"pages": 1000} | limits), Tenant("light", weight)
    for tenant, count, length in [(FLOODER, 2000, 20), (light, 500, 4)]:
        for _ in range(count):
            add(scheduler, length, tenant=tenant)
    served = serve(scheduler, 600)
    assert served[light] / served[FLOODER] == pytest.approx(weight, rel=0.1)


@pytest.mark.parametrize("limits", [{"pages": 40}, {"budget": 16}, {"max_running": 5}], ids=str)
def test_a_newcomer_gets_into_a_flooded_batch_at_once(limits):
    scheduler = make(**{"pages": 1000} | limits)
    for _ in range(1000):
        add(scheduler, 2, tenant=FLOODER)
    serve(scheduler, 12, length=100)
    newcomer = add(scheduler, 4, tenant=OTHER)
    assert (newcomer, 0, 4) in spans(step(scheduler))
    serve(scheduler, 20, length=100)
    assert len(newcomer.token_ids) >= 20


def test_a_quiet_spell_saves_up_no_credit():
    scheduler = make(pages=1000, max_running=4)
    add(scheduler, 1, tenant=OTHER)
    for _ in range(500):
        add(scheduler, 20, tenant=FLOODER)
    serve(scheduler, 20)
    for _ in range(500):
        add(scheduler, 20, tenant=OTHER)
    served = serve(scheduler, 40)
    assert served[OTHER] / served[FLOODER] == pytest.approx(1, rel=0.3)


def test_tenants_with_one_request_each_never_displace_each_other():
    scheduler = make(max_running=3)
    for number in range(9):
        add(scheduler, 2, tenant=Tenant(str(number)))
    assert len(serve(scheduler, 100)) == 9
    assert scheduler.num_preemptions == 0


def test_a_full_queue_sheds_the_newest_of_the_tenant_with_most_for_its_weight():
    limiter = QueueLimiter(6, ["gold/*=2"])

    def enter(name):
        request = Request(adapter=name)
        return request, limiter.enter(request, limiter.tenant_of(name), frozenset())

    flood = [enter(f"a:{weight}+b:1")[0] for weight in range(6)]
    assert [enter("gold/x")[1] for _ in range(4)] == flood[:1:-1]
    for name in ("gold/x", "a"):
        with pytest.raises(UnavailableError, match="the queue is full"):
            enter(name)
    assert enter("c")[1] is flood[1]


def test_a_request_that_has_begun_its_answer_is_never_shed():
    limiter, flood = QueueLimiter(3, []), [Request(), Request(), Request()]
    for request in flood:
        limiter.enter(request, FLOODER, ())
    limiter.spare(flood[2])
    assert limiter.enter(Request(), OTHER, ()) is flood[1]


def test_sending_one_request_at_a_time_wipes_out_no_debt():
    scheduler, served = make(pages=1000, max_running=1), Counter()
    for tenant in [OTHER, Tenant("third"), *[FLOODER] * 200]:
        add(scheduler, 20, tenant=tenant)
    for _ in range(600):
        for item in step(scheduler).items:
            served[tenant := item.sequence.tenant] += item.end - item.start
            if len(item.sequence.token_ids) >= 24:
                scheduler.remove(item.sequence)
                add(scheduler, 20, tenant=tenant)
    assert served[OTHER] / served[FLOODER] == pytest.approx(1, rel=0.1)


def test_service_that_nobody_waited_for_is_no_debt():
    scheduler = make(pages=10_000, max_running=16)
    for _ in range(4):
        add(scheduler, 4, tenant=OTHER)
    serve(scheduler, 500, length=1000)
    for _ in range(100):
        add(scheduler, 4, tenant=FLOODER)
    serve(scheduler, 12, length=1000)
    newcomer = add(scheduler, 4, tenant=OTHER)
    assert (newcomer, 0, 4) in spans(step(scheduler))


def test_one_tenants_slow_work_leaves_a_thread_for_another():
    workers, release, done = FairWorkers("test", 2, 1), threading.Event(), threading.Semaphore(0)
    for _ in range(5):
        workers.submit("slow", release.wait)
    workers.submit("slow", done.release)
    workers.submit("quick", done.release)
    try:
        assert done.acquire(timeout=60)
    finally:
        release.set()
    assert done.acquire(timeout=60)
    workers.close()
