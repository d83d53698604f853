"""Turns tokens into text as they come, never sending half a character or part of a stop string."""

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"


class Detokenizer:
    """Decodes new tokens behind a few old ones, since a token's leading space depends on them."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        # A character has up to four bytes, so one of these tails starts on a whole one.
        tails = (list(prompt[-count:]) for count in range(4, 8))
        self._context = next((tail for tail in tails if not decode(tail).endswith(_BROKEN)), [])
        self._context_text = decode(self._context)
        self._pending: list[int] = []
        self._sent = 0  # characters of the pending tokens' text

    def add(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self._pending_text()
        whole = text.rstrip(_BROKEN)
        new, self._sent = whole[self._sent :], max(self._sent, len(whole))
        if whole == text and (context_text := self._decode(self._pending)):
            self._context, self._context_text = self._pending, context_text
            self._pending, self._sent = [], 0
        return new

    def flush(self) -> str:
        """Bytes that never became a character, as U+FFFD."""
        return self._pending_text()[self._sent :]

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte-fallback decoders spoil a whole run of bytes while its last character is unfinished.
        return self._decode(self._pending)


class StopStrings:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held = ""

    def add(self, text: str, may_stop: bool) -> tuple[str, bool]:
        """The text that is safe to send, and whether a stop string follows it."""
        old, text, self._held = len(self._held), self._held + text, ""
        # Only a match that ends in the new text counts, and the one that ends first wins.
        found = ((text.find(s, max(0, old - len(s) + 1)), s) for s in self._strings)
        ends = [(at + len(string), at) for at, string in found if at >= 0]
        if ends and may_stop:
            return text[: min(ends)[1]], True
        for at in range(len(text) if self._strings else 0):
            if any(string.startswith(text[at:]) for string in self._strings):
                text, self._held = text[:at], text[at:]
                break
        return text, False

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
