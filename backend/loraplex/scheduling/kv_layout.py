"""Which pages a sequence needs, when some layers see only a window of its tokens.

Layers are in groups, each with its own pages. A sequence's list has, for each block of tokens, one
entry for each group. An entry is NO_PAGE if it has left the window, or is not needed yet.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

NO_PAGE = -1


@dataclass(frozen=True)
class KvLayout:
    """`reach` is the most tokens that one step computes of the sequence."""

    page_tokens: int
    windows: tuple[int | None, ...] = (None,)  # of each group

    def most_pages(self, length: int, reach: int) -> int:
        """That a sequence of that length ever holds."""
        return sum(self._end(window, 0, length, reach) for window in self.windows)

    def longest(self, num_pages: int, reach: int, limit: int) -> int:
        """The most tokens, up to `limit`, of a sequence with that many pages."""
        lengths = range(1, limit + 1)
        return bisect_right(lengths, num_pages, key=lambda length: self.most_pages(length, reach))

    def num_tokens(self, pages: Sequence[int]) -> int:
        """That the list has entries for."""
        return len(pages) // len(self.windows) * self.page_tokens

    def index(self, position: int) -> int:
        """Of the first entry for the block of that position."""
        return position // self.page_tokens * len(self.windows)

    def lacking(self, pages: Sequence[int], start: int, length: int, reach: int) -> list[int]:
        """The entries to fill, so that the sequence can go on from `start`.

        A window takes at once as many pages as it will ever hold, so a prompt never waits for more.
        """
        entries, stride = [], len(self.windows)
        for group, window in enumerate(self.windows):
            first = self._first(window, start)
            for block in reversed(range(first, self._end(window, first, length, reach))):
                entry = block * stride + group
                if entry < len(pages) and pages[entry] != NO_PAGE:
                    break
                entries.append(entry)
        return sorted(entries)

    def fill(self, pages: list[int], entries: Sequence[int], taken: Sequence[int]) -> None:
        stride = len(self.windows)
        pages += [NO_PAGE] * ((max(entries, default=-1) // stride + 1) * stride - len(pages))
        for entry, page in zip(entries, taken, strict=True):
            pages[entry] = page

    def release(self, pages: list[int], start: int) -> list[int]:
        """Takes out and returns the pages that no token from `start` on can see."""
        released, stride = [], len(self.windows)
        for group, window in enumerate(self.windows):
            entry = (self._first(window, start) - 1) * stride + group
            while entry >= 0 and pages[entry] != NO_PAGE:
                released.append(pages[entry])
                pages[entry], entry = NO_PAGE, entry - stride
        return released

    def keys(self, block_keys: Sequence[bytes]) -> list[bytes]:
        """One for each entry of those blocks."""
        endings = [b"%d" % group for group in range(len(self.windows))]
        return [key + ending for key in block_keys for ending in endings]

    def usable(self, cached: list[int]) -> list[int]:
        """The longest start of a list of cached pages that has all that its next token sees."""
        stride, blocks = len(self.windows), 0
        if self.windows == (None,):
            return cached[: cached.index(NO_PAGE)] if NO_PAGE in cached else cached
        last_gaps = [-1] * stride
        for block in range(len(cached) // stride):
            own = zip(cached[block * stride : (block + 1) * stride], last_gaps, strict=True)
            last_gaps = [block if page == NO_PAGE else gap for page, gap in own]
            firsts = (self._first(w, (block + 1) * self.page_tokens) for w in self.windows)
            if all(gap < first for gap, first in zip(last_gaps, firsts, strict=True)):
                blocks = block + 1
        pages = cached[: blocks * stride]
        for group, window in enumerate(self.windows):
            first = self._first(window, blocks * self.page_tokens)
            pages[group : first * stride : stride] = [NO_PAGE] * first
        return pages

    def _first(self, window: int | None, position: int) -> int:
        """The first block that the token there sees."""
        return max(0, position + 1 - window) // self.page_tokens if window else 0

    def _end(self, window: int | None, first: int, length: int, reach: int) -> int:
        blocks = -(-length // self.page_tokens)
        if window is None:
            return blocks
        # One more, since the window need not begin where a block does.
        return min(blocks, first + -(-(window + reach) // self.page_tokens) + 1)


def held(pages: Sequence[int]) -> list[int]:
    return [page for page in pages if page != NO_PAGE]
