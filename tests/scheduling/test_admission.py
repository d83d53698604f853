"""When arrivals are let in, with no model."""

import pytest

from tests.support.scheduling import add, make, spans, step


def busy(pages=1000, **rules):
    """A scheduler with one request that is decoding."""
    scheduler = make(pages, **rules)
    first = add(scheduler, 2)
    step(scheduler)
    return scheduler, first


def steps_sat_out(scheduler, sequence):
    for count in range(1000):
        step(scheduler)
        if sequence in scheduler.running:
            return count
    pytest.fail("it is held without bound")


@pytest.mark.parametrize(
    ("rules", "steps"),
    [
        ({}, 0),
        ({"accumulate_requests": 1, "steps_between_polls": 9}, 0),
        ({"steps_between_polls": 1}, 1),
        ({"steps_between_polls": 500}, 500),
        ({"accumulate_requests": 2, "steps_between_polls": 9}, 9),
        ({"accumulate_requests": 2}, 128),
    ],
    ids=str,
)
def test_how_long_a_lone_arrival_is_held(rules, steps):
    scheduler, _ = busy(**rules)
    for _ in range(3):  # the count starts afresh each time
        step(scheduler)
        assert steps_sat_out(scheduler, add(scheduler, 3)) == steps


@pytest.mark.parametrize("steps", [None, 50])
def test_the_kth_arrival_lets_them_all_in_together(steps):
    scheduler, first = busy(accumulate_requests=3, steps_between_polls=steps)
    a, b = add(scheduler, 3), add(scheduler, 4)
    assert spans(step(scheduler)) == [(first, 2, 3)]
    c = add(scheduler, 5)
    assert spans(step(scheduler)) == [(first, 3, 4), (a, 0, 3), (b, 0, 4), (c, 0, 5)]


def test_steps_alone_hold_any_number_and_later_arrivals_do_not_restart_the_count():
    scheduler, _ = busy(steps_between_polls=20)
    for _ in range(20):
        add(scheduler, 1), add(scheduler, 1)
        assert len(step(scheduler).items) == 1
    assert len(step(scheduler).items) == 41


def test_an_idle_engine_admits_at_once():
    scheduler, first = busy(accumulate_requests=9, steps_between_polls=99)
    held = add(scheduler, 3)
    step(scheduler)
    scheduler.remove(first)
    assert spans(step(scheduler)) == [(held, 0, 3)]


def test_the_samples_of_a_request_count_once():
    scheduler, _ = busy(accumulate_requests=2, max_running=2)
    samples = [add(scheduler, 2, request="one") for _ in range(3)]
    assert len(step(scheduler).items) == 1
    add(scheduler, 2)
    assert [item.sequence for item in step(scheduler).items[1:]] == samples
    assert len(scheduler.running_requests) == 2


def test_a_cancelled_arrival_leaves_at_once_and_no_longer_counts():
    scheduler, _ = busy(accumulate_requests=2, steps_between_polls=5)
    gone = add(scheduler, 3)
    step(scheduler), step(scheduler)
    scheduler.remove(gone)
    assert not scheduler.held
    assert steps_sat_out(scheduler, add(scheduler, 3)) == 5


def test_those_let_in_are_not_held_again_when_the_budget_splits_them():
    scheduler, first = busy(budget=5, accumulate_requests=2)
    a, b = add(scheduler, 4), add(scheduler, 3)
    assert spans(step(scheduler)) == [(first, 2, 3), (a, 0, 4)]
    add(scheduler, 1)
    assert spans(step(scheduler)) == [(first, 3, 4), (a, 4, 5), (b, 0, 3)]


def test_a_preempted_request_is_not_held():
    scheduler = make(pages=4, steps_between_polls=50)
    _, short, young = add(scheduler, 4), add(scheduler, 1), add(scheduler, 4)
    step(scheduler), step(scheduler)
    assert list(scheduler.waiting) == [young]
    scheduler.remove(short)
    assert steps_sat_out(scheduler, young) == 0


def test_no_more_than_the_most_run_and_a_place_is_refilled_at_once():
    scheduler = make(max_running=2)
    a, b, c = (add(scheduler, 2) for _ in range(3))
    assert spans(step(scheduler)) == [(a, 0, 2), (b, 0, 2)]
    scheduler.remove(a)
    assert spans(step(scheduler)) == [(b, 2, 3), (c, 0, 2)]


@pytest.mark.parametrize(("share", "tokens"), [(1, 19), (0.25, 5), (0.001, 1)])
def test_prompts_keep_to_their_share_only_while_others_decode(share, tokens):
    scheduler, first = busy(budget=20, prefill_share=share)
    long, _ = add(scheduler, 100), add(scheduler, 100)
    assert spans(step(scheduler)) == [(first, 2, 3), (long, 0, tokens)]
    scheduler.remove(first)
    assert spans(step(scheduler)) == [(long, tokens, tokens + 20)]


def test_a_running_requests_later_samples_are_not_held():
    scheduler = make(accumulate_requests=3)
    first = add(scheduler, 2)
    step(scheduler)
    later, arrival = add(scheduler, 2, request=first.request), add(scheduler, 2)
    step(scheduler)
    assert (list(scheduler.running), list(scheduler.held)) == ([first, later], [arrival])
