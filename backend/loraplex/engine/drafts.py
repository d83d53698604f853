"""Guesses a sequence's next tokens from where its last few have come before."""

from collections.abc import Sequence

# The lengths of the endings to look for, best first. One token alone is mostly a wrong guess.
_ENDINGS = (4, 3, 2)


class Drafter:
    """A draft's rows cost time whether or not they are right, so its length follows its luck."""

    def __init__(self, longest: int) -> None:
        self._longest, self._length = longest, min(2, longest)
        self._followers: dict[tuple[int, ...], int] = {}  # the position after an ending's last use
        self._num_indexed = 0

    def draft(self, token_ids: Sequence[int], room: int) -> list[int]:
        """At most `room` tokens. Between calls the tokens may only grow."""
        for end in range(self._num_indexed, len(token_ids)):
            for size in _ENDINGS:
                if size <= end:
                    self._followers[tuple(token_ids[end - size : end])] = end
        self._num_indexed = len(token_ids)
        for size in _ENDINGS:
            if start := self._followers.get(tuple(token_ids[-size:])):
                # A short loop repeats past the end of what is known.
                period = len(token_ids) - start
                return [token_ids[start + i % period] for i in range(min(room, self._length))]
        return []

    def note(self, num_drafted: int, num_right: int) -> None:
        if num_drafted:
            wanted = 2 * self._length if num_right == num_drafted else num_right + 1
            self._length = min(wanted, self._longest)
