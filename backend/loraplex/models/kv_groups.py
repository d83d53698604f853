"""Sorts attention layers into groups with one window each, so that a window can give back pages."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from loraplex.kernels.layout import CacheSlot

# All pages have one size, so the last group of each window may have room for layers that it lacks.
_MOST_PADDING = 0.1


class KvGroups(NamedTuple):
    size: int  # the layers that a page has room for
    windows: tuple[int | None, ...]  # of each group
    slots: tuple[CacheSlot, ...]  # of each layer


def group_layers(windows: Sequence[int | None], context_length: int) -> KvGroups:
    """Makes the groups as large as the padding allows, since each one costs a step some time."""
    windows = [window if window and window < context_length else None for window in windows]
    counts = Counter(windows)
    size = max(
        size
        for size in range(1, max(counts.values()) + 1)
        if sum(-count % size for count in counts.values()) <= _MOST_PADDING * len(windows)
    )
    groups: dict[tuple[int | None, int], int] = {}
    slots = []
    for layer, window in enumerate(windows):
        number, index = divmod(windows[:layer].count(window), size)
        slots.append(CacheSlot(groups.setdefault((window, number), len(groups)), index))
    return KvGroups(size, tuple(window for window, _ in groups), tuple(slots))
