"""What the choice of one token depends on, besides its logits."""

from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from loraplex.sampling.params import SamplingParams


class Draw(NamedTuple):
    params: SamplingParams
    seed: str  # of this sample of this request
    token_ids: Sequence[int]  # the prompt and all that followed
    prompt_length: int
    too_early: Collection[int]  # tokens that would end the answer before its least length
    allowed: np.ndarray | None = None  # by its grammar: a bool for each token
    forced: Collection[int] = ()  # if there are any, the token is one of these
    draft: Sequence[int] = ()  # guessed tokens that follow token_ids
    history: "History | None" = None  # the sample's own, so that no step reads all its tokens
    source: np.ndarray | None = None  # the prompt of an encoder-decoder, which token_ids lack

    @property
    def position(self) -> int:
        return len(self.token_ids) + len(self.draft)

    def last(self, count: int) -> tuple[int, ...]:
        return (*self.token_ids[-count:], *self.draft)[-count:]


class History:
    """A sample's tokens as arrays. Between calls, a draw's token_ids may only grow."""

    def __init__(self) -> None:
        self._tokens, self._num_stored = np.empty(0, np.int64), 0
        self._slots: dict[int, int] = {}  # each distinct token's index in the next two
        self._distinct, self._counts = array("q"), array("f")
        self._num_counted = self._num_in_prompt = 0

    def tokens(self, draw: Draw) -> np.ndarray:
        """With the draft. The next call may overwrite it."""
        if len(self._tokens) < draw.position:
            self._tokens = np.concatenate([self._tokens, np.empty(draw.position, np.int64)])
        new = [*draw.token_ids[self._num_stored :], *draw.draft]
        self._tokens[self._num_stored : draw.position] = new
        self._num_stored = len(draw.token_ids)
        return self._tokens[: draw.position]

    def counts(self, draw: Draw) -> tuple[np.ndarray, np.ndarray, int]:
        """The distinct tokens, how often each was generated, and how many of the first of them
        are the prompt's."""
        if not self._num_counted:
            self._distinct.extend(set(draw.token_ids[: draw.prompt_length]))
            self._slots = {token: slot for slot, token in enumerate(self._distinct)}
            self._counts.extend([0] * len(self._distinct))
            self._num_counted, self._num_in_prompt = draw.prompt_length, len(self._distinct)
        for token in draw.token_ids[self._num_counted :]:
            if token not in self._slots:
                self._slots[token] = len(self._distinct)
                self._distinct.append(token)
                self._counts.append(0)
            self._counts[self._slots[token]] += 1
        self._num_counted = len(draw.token_ids)

        distinct, counts = self._distinct[:], self._counts[:]
        for token, count in Counter(draw.draft).items():
            if token in self._slots:
                counts[self._slots[token]] += count
            else:
                distinct.append(token)
                counts.append(count)
        return np.asarray(distinct), np.asarray(counts), self._num_in_prompt
