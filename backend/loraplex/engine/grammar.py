"""Structured output: which tokens keep an answer inside a JSON schema, a regex or a choice."""

import json
import threading
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from loraplex.errors import InvalidArgumentError
from loraplex.models.sampling_params import SamplingParams
from loraplex.models.tokenizer import Tokenizer

# With free whitespace a model can write it until its budget ends.
_ONE_LINE: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
}
_LIMITS = LLParserLimits(verbose_errors=False)


class Guide:
    """One sample's place in its grammar."""

    def __init__(self, key: str, matcher: LLMatcher, vocab_size: int) -> None:
        self._key, self._matcher, self._vocab_size = key, matcher, vocab_size
        self._look_ahead()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def copy(self) -> "Guide":
        return Guide(self._key, self._matcher.deep_copy(), self._vocab_size)

    def consume(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._look_ahead()

    def _look_ahead(self) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)
        if self._matcher.is_error() or not (self.is_complete or self.allowed.any()):
            reason = " ".join(self._matcher.get_error().split())[:300] or "no token fits it"
            raise InvalidArgumentError(f"{self._key} cannot be followed: {reason}")


class Grammars:
    """Safe to call from any thread. llguidance lets go of the GIL while it compiles."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tries: WeakKeyDictionary[Tokenizer, dict[Any, LLTokenizer]] = WeakKeyDictionary()

    def compile(
        self, params: SamplingParams, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]
    ) -> Guide:
        if params.json_schema is not None:
            key = "json_schema"
            grammar = LLMatcher.grammar_from_json_schema(params.json_schema, overrides=_ONE_LINE)
        elif params.regex is not None:
            key, grammar = "regex", LLMatcher.grammar_from_regex(params.regex)
        else:
            texts = " | ".join(json.dumps(text, ensure_ascii=False) for text in params.choice)
            key, grammar = "choice", LLMatcher.grammar_from_lark(f"start: TEXT\nTEXT: {texts}")
        trie = self.trie(tokenizer, vocab_size, eos_ids)
        return Guide(key, LLMatcher(trie, grammar, log_level=0, limits=_LIMITS), vocab_size)

    def trie(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> LLTokenizer:
        if not eos_ids:
            raise InvalidArgumentError("structured output needs an end-of-sequence token")
        with self._lock:
            known = self._tries.setdefault(tokenizer, {})
            if (vocab_size, eos_ids) not in known:
                source, size = tokenizer.for_grammars(), max(vocab_size, tokenizer.size)
                wrapped = source if isinstance(source, str) else TokenizerWrapper(source)
                known[vocab_size, eos_ids] = LLTokenizer(wrapped, size, sorted(eos_ids))
            return known[vocab_size, eos_ids]
