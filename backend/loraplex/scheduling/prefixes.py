"""Names for full pages of KV, by all that their content depends on."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence


class PrefixKeys:
    """One sequence's. A page's key covers its tokens, its marks, and the key of the page before.

    A mark is anything else that the KV depends on from some position onward: a salt, an
    adapter's content, or a picture's.
    """

    def __init__(self, page_tokens: int, marks: Iterable[tuple[int, object]] = ()) -> None:
        self._page_tokens = page_tokens
        self._marks: dict[int, list[tuple[int, object]]] = {}
        for mark in marks:
            self._marks.setdefault(mark[0] // page_tokens, []).append(mark)
        self._keys: list[bytes] = []

    def between(self, token_ids: Sequence[int], first: int, end: int) -> list[bytes]:
        """Of the pages [first, end). Between calls the tokens may only grow."""
        size, keys = self._page_tokens, self._keys
        for page in range(len(keys), end):
            tokens = array("q", token_ids[page * size : (page + 1) * size]).tobytes()
            marks = repr(self._marks.get(page)).encode()
            keys.append(hashlib.sha256((keys[-1] if keys else bytes(32)) + tokens + marks).digest())
        return keys[first:end]
