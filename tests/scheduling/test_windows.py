"""A sliding window gives back the pages that have left it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loraplex.models.kv_groups import group_layers
from loraplex.scheduling.kv_layout import NO_PAGE, held
from loraplex.scheduling.prefixes import PrefixKeys
from tests.support.scheduling import add, make, step


def test_a_sequence_far_longer_than_the_pool_runs_within_its_window():
    scheduler = make(pages=6, budget=8, windows=(10,))
    sequence = add(scheduler, 100)
    while len(sequence.token_ids) < 200:
        assert step(scheduler).items
    assert len(held(sequence.pages)) <= 4
    assert scheduler.num_preemptions == 0
    scheduler.remove(sequence)
    assert scheduler.pages.num_free == 6


def test_a_cached_prefix_is_used_only_where_its_window_is_still_there():
    scheduler = make(pages=100, windows=(None, 6))
    first = add(scheduler, 41, keys=PrefixKeys(4))
    (item,) = step(scheduler).items
    scheduler.remove(first)
    scheduler.pages.withdraw([item.pages[2 * 8 + 1]])  # the window's page of tokens 32 to 35
    second = add(scheduler, 41, keys=PrefixKeys(4))
    (again,) = step(scheduler).items
    assert second.num_cached == again.start == 32
    assert again.pages[:16:2] == item.pages[:16:2]
    assert again.pages[1:16:2] == (*[NO_PAGE] * 6, *item.pages[13:16:2])


def test_a_step_never_ends_inside_a_picture():
    scheduler = make(budget=8, windows=(5,))
    add(scheduler, 40, pictures=(range(6, 25),))
    assert [step(scheduler).items[0].end for _ in range(3)] == [25, 33, 40]


@given(
    st.lists(st.none() | st.integers(1, 20), min_size=1, max_size=3),
    st.lists(st.integers(1, 60), min_size=1, max_size=4),
    st.integers(2, 20),
    st.integers(0, 10),
)
def test_every_token_finds_its_own_keys_in_the_smallest_pool(windows, lengths, budget, spare):
    most = make(windows=tuple(windows)).layout.most_pages(max(lengths) + 9, budget)
    scheduler, written = make(most + spare, budget, windows=tuple(windows)), {}
    left = {add(scheduler, length, keys=PrefixKeys(4)): length + 10 for length in lengths}
    for _ in range(2000):
        items = step(scheduler).items
        for is_reading in (False, True):
            for item, (group, window) in ((i, g) for i in items for g in enumerate(windows)):
                first = max(0, item.start + 1 - (window or item.end)) if is_reading else item.start
                for position in range(first, item.end):
                    page = item.pages[position // 4 * len(windows) + group]
                    assert page != NO_PAGE
                    if not is_reading:
                        written[page, position % 4] = (group, position)
                    assert written[page, position % 4] == (group, position)
        for sequence in [own for own, end in left.items() if len(own.token_ids) == end]:
            scheduler.remove(sequence)
            del left[sequence]
        if not left:
            break
    assert not left
    assert scheduler.pages.num_in_use == 0


@pytest.mark.parametrize(
    ("windows", "size", "groups"),
    [
        ([None] * 30, 30, (None,)),
        ([4096] * 32, 32, (4096,)),
        ([128, None] * 12, 12, (128, None)),
        ([512] * 5 + [None], 1, (512,) * 5 + (None,)),
        (([512] * 5 + [None]) * 4 + [512] * 2, 4, (512, 512, None, 512, 512, 512, 512)),
        ([8192, None], 2, (None,)),  # a window of the whole context is none
    ],
)
def test_layers_are_grouped_by_window(windows, size, groups):
    found = group_layers(windows, 8192)
    assert (found.size, found.windows) == (size, groups)
    assert len(set(found.slots)) == len(windows)
