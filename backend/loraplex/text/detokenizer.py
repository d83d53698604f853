"""Turns tokens into text as they come, never sending half a character or part of a stop string.

The work for a token does not grow with the tokens before it.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"
# A character has up to four bytes, so at most three U+FFFD can still become one. Those come from
# the last few tokens of a run, and its first few decide whether a byte-fallback decoder spoils it.
_UNSETTLED, _HEAD, _TAIL = 3, 4, 12


class Detokenizer:
    """Decodes new tokens behind a few old ones, since a token's leading space depends on them."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        # A character has up to four bytes, so one of these tails starts on a whole one.
        tails = (list(prompt[-count:]) for count in range(4, 8))
        self._context = next((tail for tail in tails if not decode(tail).endswith(_BROKEN)), [])
        self._context_text = decode(self._context)
        self._pending: list[int] = []
        self._text = ""  # of the pending tokens
        self._sent = 0  # characters of that

    def add(self, token_id: int) -> str:
        self._pending.append(token_id)
        before, text = self._text, self._pending_text()
        # Twice, because a decoder may strip a lone space.
        if text == before and not self._decode([token_id, token_id]):
            self._pending.pop()  # it is skipped, or stands for no text
            return ""
        # Text shrinks when byte-fallback tokens finish a character, which may be U+FFFD itself.
        whole = text if len(text) < len(before) else text.rstrip(_BROKEN)
        is_long = len(self._pending) >= 2 * (_HEAD + _TAIL)
        end = max(self._sent, len(whole), len(text) - _UNSETTLED if is_long else 0)
        new, self._text, self._sent = text[self._sent : end], text, end
        if whole == text and (context_text := self._decode(self._pending)):
            self._context, self._context_text = self._pending, context_text
            self._pending, self._text, self._sent = [], "", 0
        elif is_long:
            del self._pending[_HEAD:-_TAIL]
            self._text = self._pending_text()
            self._sent = len(self._text) - (len(text) - end)
        return new

    def flush(self) -> str:
        """Bytes that never became a character, as U+FFFD."""
        return self._text[self._sent :]

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte-fallback decoders spoil a whole run of bytes while its last character is unfinished.
        return self._decode(self._pending)


class StopStrings:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = tuple(sorted(strings))
        self._held = ""  # the longest ending of the text that starts a stop string
        self.found = ""

    def add(self, text: str, may_stop: bool) -> tuple[str, bool]:
        """The text that is safe to send, and whether a stop string follows it.

        Only a match that ends in the new text counts, and the one that ends first wins.
        """
        start, old, text = 0, len(self._held), self._held + text
        for end in range(old + 1, len(text) + 1):
            while start < end and not self._starts_one(text[start:end]):
                start += 1
            if may_stop and start < end and text.endswith(self._strings, start, end):
                self._held = ""
                self.found = max(
                    (s for s in self._strings if text.endswith(s, start, end)), key=len
                )
                return text[: end - len(self.found)], True
        self._held = text[start:]
        return text[:start], False

    def _starts_one(self, text: str) -> bool:
        index = bisect_left(self._strings, text)
        return index < len(self._strings) and self._strings[index].startswith(text)


class Replacer:
    """Has the effect of `str.replace` on a text that comes in pieces."""

    def __init__(self, old: str, new: str) -> None:
        self._old, self._new, self._held = old, new, ""

    def add(self, text: str, *, last: bool) -> str:
        *parts, rest = (self._held + text).split(self._old)
        sizes = () if last else range(len(self._old) - 1, 0, -1)
        self._held = next((self._old[:n] for n in sizes if rest.endswith(self._old[:n])), "")
        return self._new.join([*parts, rest.removesuffix(self._held)])
