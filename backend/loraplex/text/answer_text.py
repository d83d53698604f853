"""One sample's text: which tokens it shows, and where a stop string ends it."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from loraplex.sampling.params import SamplingParams
from loraplex.text.detokenizer import Detokenizer, Replacer, StopStrings
from loraplex.text.tokenizer import Tokenizer


class AnswerText:
    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, prompt: Sequence[int]) -> None:
        decode = tokenizer.decoder(
            skip_special=params.skip_special_tokens, keep=params.keep_special_tokens
        )
        self._detokenizer = Detokenizer(decode, prompt)
        self._stops = _Stops(tokenizer, params.stop, prompt) if params.stop else None
        # Taking out spaces could break a grammar.
        clean_ups = () if params.is_guided else tokenizer.clean_ups
        self._replacers = [Replacer(old, new) for old, new in clean_ups]

    @property
    def stop_string(self) -> str:
        """The one that has ended the answer, if any has."""
        return self._stops.found if self._stops else ""

    def add(self, token_id: int, *, shown: bool, may_stop: bool, last: bool) -> tuple[str, bool]:
        """The text that is now safe to send, and whether a stop string has ended the answer."""
        text, stopped = self._detokenizer.add(token_id) if shown else "", False
        if last:
            text += self._detokenizer.flush()
        if self._stops:
            text, stopped = self._stops.add(token_id, text, may_stop=may_stop, last=last)
        for replacer in self._replacers:
            text = replacer.add(text, last=last or stopped)
        return text, stopped


class _Piece(NamedTuple):
    """Where a token's text lies."""

    full_start: int
    full_end: int
    shown_start: int
    shown_end: int


class _Stops:
    """Looks for stop strings in two texts. The full one has every token that the model made, as
    in `generate`. In the shown one, skipping a special token may have put a stop string together.
    """

    def __init__(self, tokenizer: Tokenizer, strings: Sequence[str], prompt: Sequence[int]) -> None:
        self._detokenizer = Detokenizer(tokenizer.decoder(skip_special=False), prompt)
        self._in_full, self._in_shown = StopStrings(strings), StopStrings(strings)
        self._full_length = self._shown_length = 0
        self._full_safe = self._shown_safe = 0  # how much of each is no part of a stop string
        self._pieces: deque[_Piece] = deque()  # those not yet wholly safe in the full text
        self._unsent = ""  # the end of the shown text

    @property
    def found(self) -> str:
        return self._in_shown.found or self._in_full.found

    def add(self, token_id: int, shown: str, *, may_stop: bool, last: bool) -> tuple[str, bool]:
        full = self._detokenizer.add(token_id) + (self._detokenizer.flush() if last else "")
        full_end, shown_end = self._full_length + len(full), self._shown_length + len(shown)
        self._pieces.append(_Piece(self._full_length, full_end, self._shown_length, shown_end))
        self._full_length, self._shown_length = full_end, shown_end
        self._unsent += shown

        safe, found_in_full = self._in_full.add(full, may_stop)
        self._full_safe += len(safe)
        safe, found_in_shown = self._in_shown.add(shown, may_stop)
        self._shown_safe += len(safe)
        ends = ((self._full_safe_as_shown(), found_in_full), (self._shown_safe, found_in_shown))
        stopped = found_in_full or found_in_shown
        # At the end, text that only looked like the start of a stop string is sent after all.
        end = min((at for at, found in ends if found or not (last or stopped)), default=shown_end)
        count = max(0, len(self._unsent) - (shown_end - end))
        text, self._unsent = self._unsent[:count], self._unsent[count:]
        return text, stopped

    def _full_safe_as_shown(self) -> int:
        while self._pieces and self._pieces[0].full_end <= self._full_safe:
            self._pieces.popleft()
        if not self._pieces:
            return self._shown_length
        piece = self._pieces[0]
        return min(piece.shown_start + self._full_safe - piece.full_start, piece.shown_end)
