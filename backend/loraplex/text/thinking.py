"""Tells an answer's thinking from the rest, wherever its text is cut."""

from typing import Literal, NamedTuple

from loraplex.text.answer_format import THINK, ThinkingMarks, thinking_marks
from loraplex.text.tokenizer import Tokenizer

# Enough for a template's opening of the answer. A continued message is read from further back.
_TAIL_TOKENS, _CONTINUED_TOKENS = 24, 16384


class Thinking(NamedTuple):
    marks: ThinkingMarks
    is_open: bool  # the prompt has begun the thinking
    may_open: bool  # the template knows of thinking, and the prompt has not ended it

    @classmethod
    def after(cls, prompt: list[int], tokenizer: Tokenizer, *, is_continued: bool) -> "Thinking":
        """An adapter may have learnt to write <think> although its template has none."""
        own = thinking_marks(tokenizer.chat_template)
        marks, count = own or THINK, _CONTINUED_TOKENS if is_continued else _TAIL_TOKENS
        tail = tokenizer.decode(prompt[-count:], special=True).rstrip()
        if is_continued:
            return cls(marks, tail.rfind(marks.opening) > tail.rfind(marks.closing), False)
        may_open = own is not None and not tail.endswith(marks.closing)
        return cls(marks, tail.endswith(marks.opening), may_open)


class ThinkingSplitter:
    """Thinking counts only at the start of an answer. The space around it is dropped."""

    def __init__(self, thinking: Thinking) -> None:
        self.state: Literal["start", "thinking", "between", "answer"] = "start"
        if thinking.is_open:
            self.state = "thinking"
        self._marks, self._held, self._has_thought = thinking.marks, "", False

    def add(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The new thinking, and the new text of the answer."""
        (opening, closing, lead, _), thought = self._marks, ""
        text, self._held = self._held + text, ""
        if self.state == "start":
            if (stripped := text.lstrip()).startswith(opening):
                self.state, text = "thinking", stripped[len(opening) :]
            elif opening.startswith(stripped) and not last:
                return self._hold(text, "")
            else:
                self.state = "between" if lead else "answer"
        if self.state == "thinking":
            text = text if self._has_thought else text.lstrip()
            before, found, after = text.partition(closing)
            if not found and not last:
                sizes = range(len(closing) - 1, 0, -1)
                before = text.removesuffix(
                    next((closing[:n] for n in sizes if text.endswith(closing[:n])), "")
                )
            thought = before.rstrip()
            self._has_thought |= bool(thought)
            if not found:
                return self._hold(text[len(thought) :], thought)
            self.state, text = "between", after
        if self.state == "between":
            text = text.lstrip()
            if not text or (len(text) < len(lead) and lead.startswith(text) and not last):
                return self._hold(text, thought)
            self.state, text = "answer", text.removeprefix(lead)
        return thought, text

    def _hold(self, text: str, thought: str) -> tuple[str, str]:
        self._held = text
        return thought, ""
