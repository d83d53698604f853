"""Strict tools: an answer is free until it starts a tool call, whose arguments then fit.

A call starts at `<tool_call>`, or where JSON names a strict tool and goes on to its arguments, as
Llama 3's bare calls do. In a format that names the tool outside JSON, the arguments start after
that name, and are held to JSON. Outside a call no mask is computed.
"""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from loraplex.inputs.masks import ONE_LINE, allowed_tokens
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.text.answer_format import call_format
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
# By format: what comes before a tool's arguments, without whitespace, and the special tokens in it.
_BAR, _GAP = "\uff5c", "\u2581"
_SEP, _BEGIN = f"<{_BAR}tool{_GAP}sep{_BAR}>", f"<{_BAR}tool{_GAP}call{_GAP}begin{_BAR}>"
_HARMONY = ("<|channel|>", "<|constrain|>", "<|message|>")
_HEADS: dict[str, tuple[str, tuple[str, ...]]] = {
    "mistral": (
        r"\[TOOL_CALLS\]NAME(?:\[CALL_ID\]\w*)?\[ARGS\]",
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "harmony": (
        r"to=functions\.NAME(?:<\|channel\|>\w+?)?(?:<\|constrain\|>)?(?:json)?<\|message\|>",
        _HARMONY,
    ),
    "deepseek": (f'{_SEP}NAME```json|{_BEGIN}NAME{_SEP}|invokename="NAME">', (_SEP, _BEGIN)),
    "gemma": (r"<\|tool_call>call:NAME\{", ("<|tool_call>",)),
    "pythonic": (r"(?:\[|\),)NAME\(", ()),
}
_LONGEST_HEAD = 128  # besides the name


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


def call_grammar(functions: list[Mapping[str, Any]], *, is_bare: bool = False) -> str:
    """Of one call, from its opening brace. Each schema is a document of its own.

    A bare call is a tool's index, a colon and the arguments.
    """
    calls, rules = [], []
    for index, function in enumerate(functions):
        given = (function.get("parameters") or _NO_ARGUMENTS) if function.get("strict") else {}
        schema = {**given, "type": "object", "x-guidance": ONE_LINE}
        name = json.dumps(_quoted(function["name"]), ensure_ascii=False)
        calls.append(f"{name} KEY arguments_{index}")
        rules.append(f"arguments_{index}: %json {json.dumps(schema)}")
    start = _CALL
    if is_bare:
        start = "start: call\nSPACE: /[ \\n]{1,8}/\nAFTER: /[ \\n)`<\\],]{1,8}/"
        calls = [f'"{index}:" SPACE? arguments_{index} AFTER?' for index in range(len(functions))]
    return LLMatcher.grammar_from_lark("\n".join([start, f"call: {' | '.join(calls)}", *rules]))


def has_heads(tokenizer: Tokenizer) -> bool:
    return call_format(tokenizer.chat_template) in _HEADS


class CallGuide:
    """One sample's. `allowed` is None while the answer is free."""

    is_complete = False

    def __init__(
        self,
        functions: list[Mapping[str, Any]],
        start: LLMatcher,
        bare_start: LLMatcher | None,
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
        self._bare_start, self._bare_heads = bare_start, dict[re.Pattern[bytes], str]()
        pattern, markers = _HEADS.get(call_format(tokenizer.chat_template), ("", ()))
        self._markers = {_OPEN, *(marker.encode() for marker in markers)}
        for index, function in enumerate(functions if bare_start else ()):
            if function.get("strict"):
                name = "".join(function["name"].split())
                head = f"(?:{pattern.replace('NAME', re.escape(name))})\\Z"
                self._bare_heads[re.compile(head.encode())] = f"{index}:" + "{" * pattern.endswith(
                    "{"
                )
                self._longest = max(self._longest, _LONGEST_HEAD + len(name.encode()))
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
                elif is_free and self._bare_start and byte in b"]>n{(":  # with which a head ends
                    is_free = not self._begin_bare(self._bare_start, data[at + 1 :])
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

    def _begin_bare(self, start: LLMatcher, rest: bytes) -> bool:
        for pattern, head in self._bare_heads.items():
            if pattern.search(self._tail):
                self._matcher = start.deep_copy()
                text = head + rest.decode(errors="replace")
                self._matcher.consume_tokens(self._trie.greedy_tokenize(text))
                return True
        return False

    def _bytes(self, token_id: int) -> bytes:
        """As the reader of calls will see the token: it gets no special token but the markers."""
        if not self._trie.is_special_token(token_id):
            return self._trie.decode_bytes([token_id])
        # llguidance also counts as special some added tokens that the tokenizer does not.
        data = self._tokenizer.spell(token_id).encode()
        return data if data.strip() in self._markers or self._tokenizer.decode([token_id]) else b""


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)
