"""From the pieces of one answer to its events, which do not depend on where the pieces are cut."""

import json
import re

from loraplex_client.gateway.answers.events import Event, Toolset, joined
from loraplex_client.gateway.answers.json_calls import JsonCallReader
from loraplex_client.gateway.answers.syntaxes import SYNTAXES, Syntax
from loraplex_client.results import Completion

# Past this many failures, an open call is read again only at the end, and a further one is text.
_MAX_ATTEMPTS, _MAX_BROKEN = 256, 64


class AnswerReader:
    def __init__(self, tools: Toolset) -> None:
        self._tools = tools
        self._json: JsonCallReader | None = None
        self._blocks: _BlockReader | None = None

    @property
    def has_whole_calls(self) -> bool:
        return self._json is not None and self._json.has_whole_calls

    def read(self, piece: Completion) -> list[Event]:
        thinking, last = Event("thinking", piece.thinking), piece.finish_reason is not None
        if not self._tools.schemas:
            return joined([thinking, Event("text", piece.text)])
        if self._json is None:
            self._json = JsonCallReader(self._tools, has_short_ids=piece.call_format == "mistral")
            if (syntax := SYNTAXES.get(piece.call_format)) and not self._tools.is_held:
                self._blocks = _BlockReader(syntax, self._tools, self._json)
        if self._blocks:
            self._blocks.add(piece.text, last=last)
        else:
            self._json.add(piece.text)
        return joined([thinking, *self._json.take(last=last)])


class _BlockReader:
    """Takes out the calls of one format, each once it is whole. The rest goes on to `rest`."""

    def __init__(self, syntax: Syntax, tools: Toolset, rest: JsonCallReader) -> None:
        self._syntax, self._tools, self._rest = syntax, tools, rest
        self._marks = (*syntax.fillers, *syntax.openers)
        self._starts = re.compile("|".join(re.escape(mark[0]) for mark in self._marks))
        self._text, self._opener = "", ""  # while a call is open, the text starts with its opener
        self._has_spoken, self._attempts, self._num_broken = False, 0, 0

    def add(self, text: str, *, last: bool) -> None:
        seen, self._text = len(self._text), self._text + text
        while (self._opener or self._find_opener(last)) and self._read_call(seen, last):
            seen, self._opener, self._attempts = 0, "", 0

    def _find_opener(self, last: bool) -> bool:
        while match := self._starts.search(self._text):
            self._say(match.start())
            text = self._text
            if not last and any(len(x) > len(text) and x.startswith(text) for x in self._marks):
                return False
            mark = next((mark for mark in self._marks if text.startswith(mark)), None)
            is_late = self._syntax.opens_only_first and self._has_spoken
            if mark and mark in self._syntax.fillers:
                self._text = text.removeprefix(mark)
            elif mark and not is_late and self._num_broken < _MAX_BROKEN:
                self._opener = mark
                return True
            else:
                self._say(1)
        self._say(len(self._text))
        return False

    def _read_call(self, seen: int, last: bool) -> bool:
        """Whether the open call is settled, as a call or as text. `seen` characters are old."""
        text, closer = self._text, self._syntax.closer
        if re.match(r"<tool_call>\s*\{", text):  # Hermes' format, which any model may write
            self._say(len(self._opener))
            return True
        is_due = (
            closer
            and closer in text[max(0, seen - len(closer)) :]
            and self._attempts < _MAX_ATTEMPTS
        )
        if not (is_due or last):
            return False
        try:
            calls, end = self._syntax.read(text, self._tools.schemas)
            dumped = [json.dumps(x.arguments, ensure_ascii=False, allow_nan=False) for x in calls]
        except (ValueError, TypeError, RecursionError):
            self._attempts += 1
            if last:
                self._num_broken += 1
                self._say(len(self._opener))
            return last
        known, strict = self._tools.schemas, self._tools.strict
        if calls and all(
            call.name in known
            and isinstance(call.arguments, dict)
            and (call.is_checked or call.name not in strict)
            for call in calls
        ):
            self._text = text[end:]
            for call, arguments in zip(calls, dumped, strict=True):
                self._rest.add_call(call.name, arguments)
        else:
            self._say(end)
        return True

    def _say(self, count: int) -> None:
        said, self._text = self._text[:count], self._text[count:]
        self._has_spoken |= bool(said.strip())
        self._rest.add(said)
