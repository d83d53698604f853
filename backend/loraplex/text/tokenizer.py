"""Text to token ids and back, through transformers' tokenizer and chat template."""

import contextlib
import hashlib
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from inspect import signature
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.chat_template_utils import render_jinja_template

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import read_object
from loraplex.runtime.paths import ascii_alias, to_path
from loraplex.sampling.generation_config import model_defaults, read_generation_config
from loraplex.sampling.params import Refusal
from loraplex.text import sandbox
from loraplex.text.pairs import Encoding, encode_texts
from loraplex.text.processor import Processor, has_processor

Decode = Callable[[Sequence[int]], str]

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_BYTES = {
    letter: byte for byte, letter in bytes_to_unicode().items()
}  # as byte-level BPE spells them
# What clean_up_tokenization_spaces replaces, in transformers' order.
_CLEAN_UPS = (
    *((f" {mark}", mark) for mark in ".?!,"),
    (" ' ", "'"),
    *((f" {ending}", ending) for ending in ("n't", "'m", "'s", "'ve", "'re")),
)
_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
# transformers would take these for itself, and never show them to a template.
_RESERVED = {
    "messages",
    *signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *signature(render_jinja_template).parameters,
}


class Tokenizer:
    """Safe to call from any thread."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        # With no files, transformers would build an empty tokenizer of the model's family.
        if not any((folder / name).exists() for name in VOCABULARY_FILES):
            raise InvalidArgumentError(f"{folder} has none of {', '.join(VOCABULARY_FILES)}")
        raw = read_object(folder / "config.json")
        self.processor: Processor | None = None  # for a vision-language model
        try:
            with ascii_alias(folder) as alias:
                loader = _loader(folder, raw["model_type"])
                self._tokenizer = loader.from_pretrained(alias, trust_remote_code=trust_remote_code)
                if has_processor(alias, raw):
                    self.processor = Processor(alias, self._tokenizer, raw)
        except Exception as error:  # each tokenizer format fails in its own way
            raise InvalidArgumentError(
                f"cannot load the tokenizer or processor: {error}"
            ) from error
        # The first call clears any saved truncation and padding, which no other thread may see.
        self._tokenizer.encode("")
        # Skips transformers' own checks, because decoding runs for every token.
        self._backend: Any = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        self._anchor = self.encode("a", special=False)
        self._anchor_text = self._backend.decode(self._anchor, skip_special_tokens=False)
        self._spellings: dict[int, str] = {}  # at most one for each token
        is_bpe = isinstance(getattr(self._backend, "model", None), BPE)
        cleans = self._tokenizer.clean_up_tokenization_spaces and (
            not is_bpe or getattr(self._tokenizer, _CLEANS_BPE, False)
        )
        self.clean_ups: Sequence[tuple[str, str]] = _CLEAN_UPS if cleans else ()
        added = self._tokenizer.added_tokens_decoder.items()
        # Asks the decoder, since a token's flag and the lists of special tokens may disagree.
        self._special_ids = {token.content: i for i, token in added if not self.decode([i, i])}
        self._special_id_set = frozenset(self._special_ids.values())
        self.eos_token_id: int | None = self._tokenizer.eos_token_id
        self.bos_token: str | None = self._tokenizer.bos_token
        self._named_tokens: dict[str, str] = self._tokenizer.special_tokens_map
        self.text_template = self._tokenizer.chat_template  # which a processor's overrides
        self.set_template((self.processor and self.processor.chat_template) or self.text_template)

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal for tokenizers that behave alike, however their files were written."""
        # Trainers often name a pad token, which matters only to a template that prints it.
        template = repr(self.chat_template)
        named = sorted(item for item in self._named_tokens.items() if item[0] in template)
        special = (self.bos_token, self.eos_token_id, named, template, self.clean_ups)
        images = self.processor and self.processor.fingerprint
        return hashlib.sha256(repr((special, self._codec_digest, images)).encode()).digest()

    @cached_property
    def _codec_digest(self) -> bytes:
        """Of all that decides how text becomes ids, and ids text."""
        # This has the normalizer, the pre- and post-processor, the model, the decoder, and the
        # added tokens with their flags.
        rules = self._backend.to_str() if hasattr(self._backend, "to_str") else str(id(self))
        # transformers keeps these to itself. The second is Code Llama's.
        habits = (
            self._tokenizer.split_special_tokens,
            getattr(self._tokenizer, "fill_token", None),
        )
        return hashlib.sha256(f"{habits}{rules}".encode()).digest()

    def share_vocabulary(self, other: "Tokenizer") -> None:
        """Frees nearly all its memory, if the two differ only in templates or in the roles of
        special tokens. Call it before the tokenizer is shared."""
        if self.processor is None and self._codec_digest == other._codec_digest:
            self._tokenizer, self._backend = other._tokenizer, other._backend
            self._spellings = other._spellings

    @cached_property
    def size(self) -> int:
        return max(self._tokenizer.get_vocab().values()) + 1

    def for_grammars(self) -> Any:
        """What llguidance reads each token's bytes from."""
        return getattr(self._tokenizer, "byte_vocabulary", self._backend.to_str)()

    def set_template(self, template: Any) -> None:
        """Call it before the tokenizer is shared."""
        self.chat_template = template
        # One written for text alone would print a list of parts as Python, or fail on it.
        self.template_reads_parts = False
        if self.processor is not None:
            with contextlib.suppress(InvalidArgumentError):
                parts = [{"type": "image"}, {"type": "text", "text": "?"}]
                text = self.render([{"role": "user", "content": parts}], None)
                self.template_reads_parts = self.processor.placeholder in text

    def encode(self, text: str, *, special: bool) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def encode_texts(self, texts: Sequence[str], limit: int | None = None) -> Encoding:
        return encode_texts(self._tokenizer, texts, limit)

    @property
    def max_tokens(self) -> float:
        """The longest input that its files allow."""
        return getattr(self._tokenizer, "model_max_length", math.inf)

    def is_named(self, token_id: int) -> bool:
        """Whether its config gives that token a role, such as the separator's."""
        return token_id in getattr(self._tokenizer, "all_special_ids", ())

    def decode(self, token_ids: Sequence[int], *, special: bool = False) -> str:
        text = self._backend.decode(token_ids, skip_special_tokens=not special)
        for old, new in self.clean_ups:
            text = text.replace(old, new)
        return text

    def decoder(self, *, skip_special: bool, keep: Collection[str] = ()) -> Decode:
        """For parts of a text, so without `clean_ups`, which may span parts.

        The special tokens in `keep` stay in the text, although the others are skipped.
        """
        kept = {self._special_ids[text] for text in keep if text in self._special_ids}
        if not (skip_special and kept):
            return partial(self._backend.decode, skip_special_tokens=skip_special)
        special = self._special_id_set
        return lambda token_ids: self._backend.decode(
            [i for i in token_ids if i in kept or i not in special], skip_special_tokens=False
        )

    def spell(self, token_id: int) -> str:
        """As inside a text. Alone, a SentencePiece token would lose its leading space."""
        if token_id not in self._spellings:
            decode, anchor = self.decoder(skip_special=False), self._anchor_text
            text = decode([*self._anchor, token_id])
            own = text[len(anchor) :] if text.startswith(anchor) else decode([token_id])
            self._spellings[token_id] = own
        return self._spellings[token_id]

    def raw_bytes(self, token_id: int) -> bytes:
        """Of a token that holds part of a character."""
        piece = self._tokenizer.convert_ids_to_tokens(token_id)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        if _BYTES.keys() >= set(piece):
            return bytes(_BYTES[letter] for letter in piece)
        return self.spell(token_id).encode()

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: Any,
        variables: Mapping[str, Any] | None = None,
        *,
        opens_answer: bool = True,
        continues: bool = False,
    ) -> str:
        if not self.chat_template:
            raise InvalidArgumentError(
                "this model has no chat template. Send a plain prompt (to /v1/completions at the "
                "OpenAI gateway, or as text_input to Triton), or serve it with --chat-template",
                reason="no_chat_template",
            )
        template, tokens = self.chat_template, self._named_tokens
        if isinstance(template, dict):  # chosen as transformers does
            choice = "tool_use" if tools and "tool_use" in template else "default"
            if choice not in template:
                raise InvalidArgumentError(
                    f"the chat template cannot be chosen: none of {shown(sorted(template))} is "
                    "named 'default'"
                )
            template = template[choice]
        for name in variables or ():
            if name in _RESERVED or name in tokens:
                raise InvalidArgumentError(f"chat_template_kwargs may not set {shown(name)}")
        given = {**tokens, **(variables or {}), "add_generation_prompt": opens_answer}
        given |= {"continue_final_message": True} if continues else {}
        return sandbox.render(template, messages, tools or None, given)


@dataclass(frozen=True)
class TextRules:
    """How a model, or an adapter with files of its own, reads prompts and ends its answers."""

    tokenizer: Tokenizer
    listed_eos: frozenset[int]  # by generation_config.json
    sampling_defaults: Mapping[str, Any]
    # The tokens that open each role's turn. Baichuan has these in place of a template.
    turn_tokens: Mapping[str, int]

    @classmethod
    def read(
        cls, folder: Path, chat_template: str | None = None, trust_remote_code: bool = False
    ) -> "TextRules":
        generation, tokenizer = read_generation_config(folder), Tokenizer(folder, trust_remote_code)
        if chat_template is not None:
            tokenizer.set_template(_read_template(to_path(chat_template).expanduser()))
        return cls(tokenizer, frozenset(), {}, {}).updated(generation)

    @property
    def can_chat(self) -> bool:
        return bool(self.tokenizer.chat_template or self.turn_tokens)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why requests will be refused, unless they override generation_config.json."""
        return tuple(x.message for x in self.sampling_defaults.values() if isinstance(x, Refusal))

    def updated(self, generation_config: Mapping[str, Any]) -> "TextRules":
        listed = generation_config.get("eos_token_id")
        listed = listed if isinstance(listed, list) else [listed]
        ids = frozenset(i for i in listed if type(i) is int and i >= 0) or self.listed_eos
        ends = ids or [i for i in [self.tokenizer.eos_token_id] if i is not None]
        turns = {role: generation_config.get(f"{role}_token_id") for role in ("user", "assistant")}
        whole = {role: token for role, token in turns.items() if type(token) is int}
        return replace(
            self,
            listed_eos=ids,
            sampling_defaults=model_defaults(generation_config, ends),
            turn_tokens=whole if whole == turns else self.turn_tokens,
        )

    def eos_ids(self, vocab_size: int) -> frozenset[int]:
        ids = (*self.listed_eos, self.tokenizer.eos_token_id)
        return frozenset(token for token in ids if token is not None and 0 <= token < vocab_size)


def _loader(folder: Path, model_type: str) -> Any:
    path = folder / "tokenizer_config.json"
    name = (read_object(path) if path.exists() else {}).get("tokenizer_class") or model_type
    if str(name).lower() not in ("baichuan", "baichuantokenizer"):
        return AutoTokenizer
    from loraplex.text.sentencepiece_tokenizer import PieceTokenizer  # which brings sentencepiece

    return PieceTokenizer


def _read_template(path: Path) -> str:
    try:
        template = path.read_text(encoding="utf-8-sig")
        render_jinja_template([], chat_template=template)  # which only compiles it
    except (OSError, UnicodeError, TemplateSyntaxError) as error:
        raise InvalidArgumentError(f"cannot use the chat template {path}: {error}") from None
    if "{{" not in template:
        raise InvalidArgumentError(f"the chat template {path} prints no message: it has no {{{{")
    return template
