"""Lets a model think freely, within a budget, before its grammar applies."""

import copy
from typing import TYPE_CHECKING

import numpy as np

from loraplex.text.thinking import Thinking, ThinkingSplitter
from loraplex.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from loraplex.inputs.grammar import Guide


class ThinkingGuide:
    """A `Guide`. `inner` is the answer's own, if it has one."""

    def __init__(
        self,
        inner: "Guide | None",
        thinking: Thinking,
        budget: int | None,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_ids: frozenset[int],
    ) -> None:
        self._inner, self._thinking, self._budget = inner, thinking, budget
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._opening, self._closing, self._lead = (
            tokenizer.encode(text, special=False) for text in thinking.marks[:3]
        )
        # An answer that must fit a grammar may not end, or open, in any other way.
        self._is_held = inner is not None and inner.allowed is not None
        self._while_thinking = None
        if self._is_held:
            self._while_thinking = ~self._only(*eos_ids)
        self._splitter = ThinkingSplitter(thinking)
        self._forced: list[int] = []
        self._count = 0
        self._is_answering = self._is_held and not (thinking.is_open or thinking.may_open)

    @property
    def allowed(self) -> np.ndarray | None:
        if self._forced:
            return self._only(self._forced[0])
        own = self._inner.allowed if self._inner else None
        if self._is_answering:
            return own
        if self._splitter.state == "thinking":
            return self._while_thinking
        if own is None:
            return None
        return self._only(self._opening[0]) | (False if self._lead else own)

    @property
    def is_complete(self) -> bool:
        return self._is_answering and self._inner is not None and self._inner.is_complete

    def copy(self) -> "ThinkingGuide":
        """Of a guide that has consumed nothing."""
        twin = copy.copy(self)
        twin._inner = self._inner and self._inner.copy()
        twin._splitter = ThinkingSplitter(self._thinking)
        return twin

    def consume(self, token_id: int) -> None:
        if self._forced:
            self._forced = self._forced[1:]
        elif self._is_held and not self._is_answering and self._splitter.state == "start":
            own = self._inner.allowed if self._inner else None
            self._is_answering = not self._lead and own is not None and bool(own[token_id])
            self._forced = [] if self._is_answering else self._opening[1:]
        if self._is_answering:
            return self._pass_on([token_id])
        was_thinking = self._splitter.state == "thinking"
        _, answer = self._splitter.add(self._tokenizer.spell(token_id))
        if self._splitter.state == "thinking":
            self._count += was_thinking
            if self._budget is not None and self._count >= self._budget and not self._forced:
                self._forced = self._closing
        elif self._splitter.state == "between" and self._is_held and self._lead:
            self._forced = self._lead if was_thinking else self._forced
        elif self._splitter.state == "answer" or (
            self._splitter.state == "between" and self._is_held
        ):
            self._is_answering, self._forced = True, []
            # The token that ends the thinking may go on into the answer.
            is_whole = answer == self._tokenizer.spell(token_id)
            self._pass_on([token_id] if is_whole else self._tokenizer.encode(answer, special=False))
        return None

    def _pass_on(self, token_ids: list[int]) -> None:
        if self._inner:
            for token_id in token_ids:
                self._inner.consume(token_id)

    def _only(self, *token_ids: int) -> np.ndarray:
        mask = np.zeros(self._vocab_size, bool)
        mask[list(token_ids)] = True
        return mask
