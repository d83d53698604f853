"""Structured output: which tokens keep an answer inside a JSON schema, a regex or a choice."""

import copy
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from loraplex.inputs import call_guide
from loraplex.inputs.masks import ONE_LINE, allowed_tokens
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.sampling.params import SamplingParams
from loraplex.text.tokenizer import Tokenizer

T = TypeVar("T")

_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance allows a slice's tokens all at once, and walks the others one by one. Its own slices
# suit JSON strings. With these, a mask of `[a-z ]{1,400}` took 0.14 ms in place of 0.54.
_SLICES = [*LLTokenizer.general_slices(), "[a-z]{1,12}", "[a-z ]{1,12}", "[a-zA-Z ]{1,12}"]
_CACHED_GRAMMARS, _CACHED_TRIES = 16, 4  # for each tokenizer


class Guide(Protocol):
    """One sample's place in its grammar."""

    @property
    def allowed(self) -> np.ndarray | None:
        """A bool for each token, or None if any may come next. It may be shared."""

    @property
    def is_complete(self) -> bool: ...

    def copy(self) -> "Guide": ...

    def consume(self, token_id: int) -> None: ...


class _AnswerGuide:
    """Holds the whole answer to a grammar."""

    def __init__(self, label: str, matcher: LLMatcher, vocab_size: int) -> None:
        self._label, self.matcher, self._vocab_size = label, matcher, vocab_size
        self.allowed = allowed_tokens(matcher, vocab_size, label)

    @property
    def is_complete(self) -> bool:
        return self.matcher.is_stopped()

    def copy(self) -> "_AnswerGuide":
        twin = copy.copy(self)
        twin.matcher = self.matcher.deep_copy()
        return twin

    def consume(self, token_id: int) -> None:
        self.matcher.consume_token(token_id)
        self.allowed = allowed_tokens(self.matcher, self._vocab_size, self._label)


class _Recent:
    """The last few things that were made. Those who want one that is being made wait for it."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._made: OrderedDict[Hashable, Future[Any]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        own = Future[T]()
        with self._lock:
            future = self._made.setdefault(key, own)
            self._made.move_to_end(key)
            if len(self._made) > self._size:
                self._made.popitem(last=False)
        if future is own:
            try:
                own.set_result(make())
            except BaseException as error:  # a panic in Rust is no Exception
                own.set_exception(error)
                with self._lock:
                    self._made.pop(key, None)
        return future.result()


class Grammars:
    """Safe to call from any thread. llguidance lets go of the GIL while it compiles."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._caches: WeakKeyDictionary[Tokenizer, tuple[_Recent, _Recent]] = WeakKeyDictionary()

    def compile(
        self, params: SamplingParams, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]
    ) -> Guide:
        """Requests with one grammar share the result, so consume tokens only on a copy of it."""
        trie, functions = self.trie(tokenizer, vocab_size, eos_ids), None
        if params.json_schema and call_guide.TOOL_CALLS in (
            schema := json.loads(params.json_schema)
        ):
            functions = call_guide.read_functions(schema)

        def build() -> _AnswerGuide:
            label, grammar = _grammar(params, functions)
            matcher = LLMatcher(trie, grammar, log_level=0, limits=_LIMITS)
            return _AnswerGuide(label, matcher, vocab_size)

        # With the salt, so that no tenant can tell from the time what another has compiled.
        key = (
            params.json_schema,
            params.regex,
            params.choice,
            params.max_values,
            params.cache_salt,
        )
        guide = self._caches_of(tokenizer)[1].get((*key, vocab_size, eos_ids), build)
        if functions is None:
            return guide

        def build_bare() -> LLMatcher:
            grammar = call_guide.call_grammar(functions, is_bare=True)
            return LLMatcher(trie, grammar, log_level=0, limits=_LIMITS)

        bare = None
        if call_guide.has_heads(tokenizer):
            bare = self._caches_of(tokenizer)[1].get(
                (*key, vocab_size, eos_ids, "bare"), build_bare
            )
        return call_guide.CallGuide(functions, guide.matcher, bare, trie, tokenizer, vocab_size)

    def trie(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> LLTokenizer:
        if not eos_ids:
            raise InvalidArgumentError("structured output needs an end-of-sequence token")

        def build() -> LLTokenizer:
            source, size = tokenizer.for_grammars(), max(vocab_size, tokenizer.size)
            wrapped = source if isinstance(source, str) else TokenizerWrapper(source)
            return LLTokenizer(wrapped, size, sorted(eos_ids), _SLICES)

        return self._caches_of(tokenizer)[0].get((vocab_size, eos_ids), build)

    def _caches_of(self, tokenizer: Tokenizer) -> tuple[_Recent, _Recent]:
        """Of its tries, and of its grammars."""
        with self._lock:
            empty = _Recent(_CACHED_TRIES), _Recent(_CACHED_GRAMMARS)
            return self._caches.setdefault(tokenizer, empty)


def _grammar(params: SamplingParams, functions: Any) -> tuple[str, str]:
    """What to call it in an error, and its text."""
    if functions is not None:
        return call_guide.LABEL, call_guide.call_grammar(functions)
    if params.json_schema is not None and params.max_values > 1:
        schema = json.dumps({**json.loads(params.json_schema), "x-guidance": ONE_LINE})
        rules = f'start: value ("\\n" value){{0,{params.max_values - 1}}}\nvalue: %json {schema}'
        return "json_schema", LLMatcher.grammar_from_lark(rules)
    if params.json_schema is not None:
        grammar = LLMatcher.grammar_from_json_schema(params.json_schema, overrides=ONE_LINE)
        return "json_schema", grammar
    if params.regex is not None:
        return "regex", LLMatcher.grammar_from_regex(params.regex)
    texts = " | ".join(json.dumps(text, ensure_ascii=False) for text in params.choice)
    return "choice", LLMatcher.grammar_from_lark(f"start: TEXT\nTEXT: {texts}")
