"""The scheduler with no model."""

import random
from unittest.mock import ANY

import pytest

from loraplex.scheduling.admission import Pace
from loraplex.scheduling.pages import AdapterNeed
from tests.support.scheduling import add, make, spans, step

A, B, PIN = AdapterNeed("a", 3), AdapterNeed("b", 3), AdapterNeed("pin", 3, pinned=True)


def test_a_long_prompt_is_chunked_behind_the_decodes():
    scheduler = make(budget=8)
    short = add(scheduler, 3)
    step(scheduler)
    long, later = add(scheduler, 16), add(scheduler, 2)
    assert spans(step(scheduler)) == [(short, 3, 4), (long, 0, 7)]
    assert spans(step(scheduler)) == [(short, 4, 5), (long, 7, 14)]
    assert spans(step(scheduler)) == [(short, 5, 6), (long, 14, 16), (later, 0, 2)]


def test_prompts_are_paced_only_for_a_stream_and_more_as_their_attention_grows():
    for streamed, counts in [(False, [199, 199]), (True, [36, 18])]:
        scheduler = make(pages=200, budget=200)
        scheduler.pace = Pace(attention_span=36)
        add(scheduler, 1, streamed=streamed)
        step(scheduler)
        add(scheduler, 500)
        items = [step(scheduler).items[1] for _ in counts]
        assert [item.end - item.start for item in items] == counts


def test_a_cold_adapter_is_uploaded_a_step_ahead_only_while_others_decode():
    scheduler = make()
    scheduler.uploads_ahead = True
    first = add(scheduler, 2, A)
    assert spans(step(scheduler)) == [(first, 0, 2)]
    cold, warm, also_cold = add(scheduler, 2, B), add(scheduler, 2, A), add(scheduler, 2, A, B)
    batch = step(scheduler)
    assert (spans(batch), batch.early) == ([(first, 2, 3), (warm, 0, 2)], (cold, also_cold))
    batch = step(scheduler)
    assert (spans(batch)[2:], batch.early) == ([(cold, 0, 2), (also_cold, 0, 2)], ())


def test_the_youngest_is_preempted_and_comes_back_first():
    scheduler = make(pages=2)
    old, young, queued = add(scheduler, 4), add(scheduler, 4), add(scheduler, 1)
    step(scheduler)
    assert spans(step(scheduler)) == [(old, 4, 5)]
    assert list(scheduler.waiting) == [young, queued]
    scheduler.remove(old)
    assert spans(step(scheduler)) == [(young, 0, 5)]


def test_removal_frees_pages_at_once():
    scheduler = make(pages=10, budget=4)
    running, waiting = add(scheduler, 20, A), add(scheduler, 4)
    step(scheduler)
    assert scheduler.pages.num_free == 2
    scheduler.remove(running)
    scheduler.remove(waiting)
    assert scheduler.pages.has_room(10)
    assert step(scheduler).items == ()


def test_requests_for_one_adapter_share_its_pages():
    scheduler = make(pages=5)
    add(scheduler, 2, A), add(scheduler, 2, A)
    first, second = step(scheduler).items
    assert first.adapter_pages == second.adapter_pages


def test_kv_grows_at_the_cost_of_the_adapter_that_has_been_idle_longest():
    scheduler = make(pages=8)
    for adapter in (A, B, A):
        sequence = add(scheduler, 1, adapter)
        assert step(scheduler).evicted == ()
        scheduler.remove(sequence)
    add(scheduler, 12)
    assert step(scheduler).evicted == ("b",)


def test_a_cold_adapter_is_not_overtaken_by_a_busy_one():
    scheduler = make(pages=5)
    first = add(scheduler, 1, A)
    step(scheduler)
    cold, _ = add(scheduler, 1, B), add(scheduler, 1, A)
    assert spans(step(scheduler)) == [(first, 1, 2)]
    scheduler.remove(first)
    assert spans(step(scheduler)) == [(cold, 0, 1)]


def test_a_pinned_adapter_gives_way_only_to_what_could_not_otherwise_run():
    scheduler = make(pages=8)
    user = add(scheduler, 1, PIN)
    step(scheduler)
    scheduler.remove(user)
    first, second, huge = add(scheduler, 1, A), add(scheduler, 1, B), add(scheduler, 30)
    assert step(scheduler) == (((first, 0, 1, ANY, ANY, ()),), (), ())
    scheduler.remove(first)
    assert step(scheduler) == (((second, 0, 1, ANY, ANY, ()),), ("a",), ())
    scheduler.remove(second)
    assert step(scheduler) == (((huge, 0, 30, ANY, ANY, ()),), ("b", "pin"), ())


def test_a_mix_spares_its_own_resident_part():
    scheduler = make(pages=8)
    for adapter in (A, B):
        sequence = add(scheduler, 1, adapter)
        step(scheduler)
        scheduler.remove(sequence)
    add(scheduler, 1, AdapterNeed("c", 3), A)
    assert step(scheduler).evicted == ("b",)


@pytest.mark.parametrize("seed", range(60))
def test_under_churn_no_page_has_two_owners_and_all_finish(seed):
    draw = random.Random(seed)
    rules = {
        "accumulate_requests": draw.choice([None, 4]),
        "steps_between_polls": draw.choice([None, 7]),
        "max_running": draw.choice([None, 2]),
        "prefill_share": draw.choice([1, 0.1]),
    }
    scheduler = make(pages=15, budget=draw.choice([1, 5, 40]), **rules)
    scheduler.pace, scheduler.uploads_ahead = draw.choice([None, Pace(0.5)]), draw.random() < 0.5
    ends, arrivals, placed = {}, 60, {}
    for _ in range(5000):
        if arrivals and draw.random() < 0.3:
            arrivals -= 1
            sequence = add(
                scheduler, draw.randint(1, 20), *draw.sample([A, B, PIN], draw.randint(0, 2))
            )
            sequence.streamed = draw.random() < 0.5
            ends[sequence] = len(sequence.token_ids) + draw.randint(1, 16)
        batch = step(scheduler)
        assert sum(p.end - p.start for p in batch.items) <= scheduler.max_batch_tokens
        assert batch.items or not ends
        assert len(scheduler.running) <= (rules["max_running"] or 15)
        for digest in batch.evicted:
            del placed[digest]
        in_flight = {}
        for sequence in batch.early:
            for need, pages in zip(sequence.adapters, sequence.adapter_pages, strict=True):
                if need.digest not in placed:
                    in_flight[need.digest] = placed[need.digest] = pages
        for item in batch.items:
            assert not any(need.digest in in_flight for need in item.sequence.adapters)
            assert item.start < item.end <= 4 * len(item.pages)
            for need, pages in zip(item.sequence.adapters, item.adapter_pages, strict=True):
                assert placed.setdefault(need.digest, pages) == pages
        held = [page for sequence in scheduler.running for page in sequence.pages]
        held += [page for pages in placed.values() for page in pages]
        assert len(held) == len(set(held)) == 15 - scheduler.pages.num_free
        for sequence, end in list(ends.items()):
            if len(sequence.token_ids) == end or draw.random() < 0.005:
                scheduler.remove(sequence)
                del ends[sequence]
    assert not arrivals
    assert not ends
    assert scheduler.pages.has_room(15, last_resort=True)
