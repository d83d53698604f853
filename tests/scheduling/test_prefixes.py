"""The prefix cache and drafts, with no model. Pages hold four tokens."""

import random

import pytest

from loraplex.scheduling.pages import AdapterNeed
from loraplex.scheduling.prefixes import PrefixKeys
from loraplex.scheduling.scheduler import Sequence
from tests.support.scheduling import make, spans, step

A = AdapterNeed("a", 3)


def add(scheduler, tokens, *marks, adapters=()):
    sequence = Sequence(list(tokens), adapters, keys=PrefixKeys(4, marks))
    scheduler.add(sequence)
    return sequence


def run_alone(scheduler, tokens, *marks, **fields):
    """Returns how many of its tokens were cached."""
    sequence = add(scheduler, tokens, *marks, **fields)
    step(scheduler)
    scheduler.remove(sequence)
    return sequence.num_cached


def test_whole_pages_of_a_common_start_are_reused_but_never_the_last_token():
    scheduler = make()
    assert run_alone(scheduler, range(14)) == 0
    assert run_alone(scheduler, [*range(11), 99, 99]) == 8
    assert run_alone(scheduler, range(13)) == 12
    assert run_alone(scheduler, range(12)) == 8
    assert run_alone(scheduler, [99, *range(1, 14)]) == 0


def test_a_mark_parts_sequences_from_its_page_on():
    scheduler = make()
    run_alone(scheduler, range(17))
    marks = [(0, "x"), (9, "x"), (10, "x"), (9, "y"), (9, "x")]
    assert [run_alone(scheduler, range(17), mark) for mark in marks] == [0, 8, 8, 8, 16]


def test_arrivals_of_one_step_share_and_need_room_only_once():
    scheduler = make(pages=4)
    a, b = add(scheduler, range(9)), add(scheduler, range(9))
    assert spans(step(scheduler)) == [(a, 0, 9), (b, 8, 9)]
    scheduler.remove(a)
    assert not scheduler.pages.has_room(2)


def test_the_ends_of_prefixes_and_adapters_go_by_recency():
    scheduler = make(pages=9)
    run_alone(scheduler, range(13))
    run_alone(scheduler, [50], adapters=(A,))
    run_alone(scheduler, range(100, 113))  # takes the first prefix's last page
    assert scheduler.pages.num_adapter_pages == 3
    assert run_alone(scheduler, range(13)) == 8
    assert scheduler.pages.num_adapter_pages == 0


def test_what_a_failed_step_wrote_is_not_offered():
    scheduler = make()
    run_alone(scheduler, range(5))
    sequences = [add(scheduler, range(13)) for _ in range(2)]
    for item in scheduler.schedule().items:
        scheduler.distrust(item)
    for sequence in sequences:
        scheduler.remove(sequence)
    assert [run_alone(scheduler, range(13)) for _ in range(2)] == [4, 12]
    assert len(scheduler.pages.take(100)) == 100


def test_a_draft_gets_only_spare_tokens_and_pages():
    scheduler = make(pages=3, budget=6)
    a = add(scheduler, [1, 2])
    step(scheduler)
    a.draft, b = [7] * 9, add(scheduler, [1, 2, 3])
    assert [item.draft for item in step(scheduler).items] == [(7, 7), ()]
    scheduler.remove(b)
    assert step(scheduler).items[0].draft == (7,) * 5
    assert scheduler.num_preemptions == 0


@pytest.mark.parametrize("seed", range(40))
def test_under_churn_every_sequence_reads_only_its_own_prefix(seed):
    """Each slot records the tokens up to it, as real KV depends on them."""
    draw, slots, ends, arrivals = random.Random(seed), {}, {}, 80
    scheduler = make(pages=14, budget=draw.choice([3, 40]))
    while arrivals or ends:
        assert scheduler.num_steps < 10_000
        if arrivals and draw.random() < 0.4:
            arrivals -= 1
            tokens = [draw.randrange(2)] * draw.randint(1, 14) + draw.choices([0, 1], k=3)
            sequence = add(scheduler, tokens, adapters=draw.choice([(), (A,)]))
            ends[sequence] = len(tokens) + draw.randint(1, 16)
        batch = scheduler.schedule()
        assert (
            sum(p.end - p.start + len(p.draft) for p in batch.items) <= scheduler.max_batch_tokens
        )
        seen = {p: [*p.sequence.token_ids[: p.end], *p.draft] for p in batch.items}
        for item, tokens in seen.items():
            for page in (page for own in item.adapter_pages for page in own):
                slots |= {(page, i): "adapter" for i in range(4)}
            for i in range(item.start, len(tokens)):
                slots[item.pages[i // 4], i % 4] = tokens[: i + 1]
        for item, tokens in seen.items():
            assert all(
                slots[item.pages[i // 4], i % 4] == tokens[: i + 1] for i in range(len(tokens))
            )
            sequence = item.sequence
            if not sequence.num_pending:
                right = draw.randint(0, len(item.draft))
                sequence.token_ids += [*item.draft[:right], draw.randrange(2)]
                scheduler.accept(sequence, right)
                sequence.draft = draw.choices([0, 1], k=draw.randrange(6))
        for sequence, end in list(ends.items()):
            if len(sequence.token_ids) >= end or draw.random() < 0.01:
                scheduler.remove(sequence)
                del ends[sequence]
    assert sorted(scheduler.pages.take(14)) == list(range(14))
