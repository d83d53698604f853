"""Where each token starts in an answer's text."""

import codecs
from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")
# Or each token of a long run of special tokens would search all of the text that is left.
_MAX_SLACK = 4096


class Offsets(Generic[T]):
    """Tokens are matched against the text, which lacks special tokens and may lag behind."""

    def __init__(self, start: int = 0) -> None:
        self._at, self._text = start, ""  # the text from there on
        self._slack = 0  # how much of it may belong to tokens that matched nothing
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._waiting: deque[tuple[T, str]] = deque()

    def place(
        self, text: str, tokens: Iterable[tuple[T, bytes]], *, last: bool
    ) -> list[tuple[T, int]]:
        """The tokens whose text has come, each with its offset."""
        self._waiting.extend((token, self._decoder.decode(data)) for token, data in tokens)
        text, used, placed = self._text + text, 0, []
        while self._waiting:
            token, word = self._waiting[0]
            if not last and used + len(word) > len(text) and word.startswith(text[used:]):
                break
            self._waiting.popleft()
            # SentencePiece puts a space of its own before the first word.
            if not text.startswith(word, used) and text.startswith(word.removeprefix(" "), used):
                word = word.removeprefix(" ")
            found = text.find(word, used, used + self._slack + len(word))
            placed.append((token, self._at + max(found, used)))
            if found < 0:
                self._slack = min(self._slack + 4 * len(word), _MAX_SLACK)
            elif word:
                used, self._slack = found + len(word), 0
        self._at, self._text = self._at + used, text[used:]
        return placed
