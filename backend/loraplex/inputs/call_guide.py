"""Strict tools: an answer is free until it starts a tool call, whose arguments then fit.

A call starts at `<tool_call>`, or where JSON names a strict tool and goes on to its arguments, as
Llama 3's bare calls do. Outside a call no mask is computed.
"""

import copy
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from loraplex.inputs.masks import ONE_LINE, allowed_tokens
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.text.tokenizer import Tokenizer

# A json_schema with this key has a list of tools there, and holds only for calls of them.
TOOL_CALLS = "x-tool-calls"
LABEL = "a strict tool's parameters"

_OPEN = b"<tool_call>"
_ARGUMENTS = ("arguments", "parameters")
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_SPACES = frozenset(b" \t\n\r\v\f")
# The closing brace may share its token with the start of whatever follows a call.
_CALL = r"""start: SPACE? "{" SPACE? "\"name\":" " "? call END
SPACE: /[ \n]{1,8}/
KEY: /,[ \n]{0,8}"(arguments|parameters)": ?/
END: /[ \n]{0,8}\}[ \n;]{0,8}(<\/?)?/
"""


def read_functions(schema: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    tools = schema[TOOL_CALLS]
    if len(schema) == 1 and isinstance(tools, list) and all(isinstance(x, dict) for x in tools):
        functions = [tool.get("function", tool) for tool in tools]
        if functions and all(
            isinstance(function, dict)
            and isinstance(function.get("name"), str)
            and isinstance(function.get("parameters"), dict | None)
            for function in functions
        ):
            return functions
    raise InvalidArgumentError(
        f"{TOOL_CALLS} must be json_schema's only key, and list tools that each have a name and "
        "perhaps a schema of parameters"
    )


def call_grammar(functions: list[Mapping[str, Any]]) -> str:
    """Of one call, from its opening brace. Each schema is a document of its own."""
    calls, rules = [], []
    for index, function in enumerate(functions):
        given = (function.get("parameters") or _NO_ARGUMENTS) if function.get("strict") else {}
        schema = {**given, "type": "object", "x-guidance": ONE_LINE}
        name = json.dumps(_quoted(function["name"]), ensure_ascii=False)
        calls.append(f"{name} KEY arguments_{index}")
        rules.append(f"arguments_{index}: %json {json.dumps(schema)}")
    return LLMatcher.grammar_from_lark("\n".join([_CALL, f"call: {' | '.join(calls)}", *rules]))


class CallGuide:
    """One sample's. `allowed` is None while the answer is free."""

    is_complete = False

    def __init__(
        self,
        functions: list[Mapping[str, Any]],
        start: LLMatcher,
        trie: LLTokenizer,
        tokenizer: Tokenizer,
        vocab_size: int,
    ) -> None:
        self.allowed: np.ndarray | None = None
        self._start, self._trie, self._tokenizer = start, trie, tokenizer
        self._vocab_size = vocab_size
        self._matcher: LLMatcher | None = None
        # How a call may begin, with no whitespace, and how the grammar spells that beginning. A
        # key is matched without its closing quote, whose token often reaches into the arguments.
        self._heads = {_OPEN: ""}
        for name in (_quoted(x["name"]) for x in functions if x.get("strict")):
            for key in _ARGUMENTS:
                head = f'"name": {name}, "{key}'
                self._heads[b"".join(head.encode().split())] = "{" + head
        self._endings, self._longest = tuple(self._heads), max(map(len, self._heads))
        self._tail = b""  # of the answer, with no whitespace

    def copy(self) -> "CallGuide":
        """Of a guide that has consumed nothing."""
        return copy.copy(self)

    def consume(self, token_id: int) -> None:
        data, is_free = self._bytes(token_id), self._matcher is None
        if self._matcher is not None:
            self._matcher.consume_token(token_id)
        for at, byte in enumerate(data):
            if byte not in _SPACES:
                self._tail = (self._tail + bytes([byte]))[-self._longest :]
                if is_free and self._tail.endswith(self._endings):
                    is_free = not self._begin(data[at + 1 :])
        if self._matcher is None or self._matcher.is_accepting():
            self._matcher = self.allowed = None
        else:
            self.allowed = allowed_tokens(self._matcher, self._vocab_size, LABEL)

    def _begin(self, rest: bytes) -> bool:
        """Whether a call has begun, given what the same token has after its head."""
        head = next(text for end, text in self._heads.items() if self._tail.endswith(end))
        matcher = self._start.deep_copy()
        matcher.consume_tokens(self._trie.greedy_tokenize(head + rest.decode(errors="replace")))
        # The same token may go on as other text. If it goes on as a bad call, the request fails.
        if matcher.is_error() and rest.strip()[:1] not in (b"", b'"'):
            return False
        self._matcher = matcher
        return True

    def _bytes(self, token_id: int) -> bytes:
        """As the reader of calls will see the token: it gets no special token but the markers."""
        if not self._trie.is_special_token(token_id):
            return self._trie.decode_bytes([token_id])
        # llguidance also counts as special some added tokens that the tokenizer does not.
        data = self._tokenizer.spell(token_id).encode()
        return data if data.strip() == _OPEN or self._tokenizer.decode([token_id]) else b""


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)
