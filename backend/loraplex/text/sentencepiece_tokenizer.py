"""Plain SentencePiece, in place of the tokenizer that Baichuan ships as remote code."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

_DEFAULTS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


class PieceTokenizer(SentencePieceBackend):
    """transformers reads the settings, and splits out the special and added tokens."""

    # No BOS by default: the publisher's files say so, and transformers 5 drops that on saving.
    def __init__(self, add_bos_token: bool = False, add_eos_token: bool = False, **kwargs: Any):
        super().__init__(**(_DEFAULTS | kwargs | {"legacy": True}))  # legacy: text goes in as it is
        # The publisher marks </s> so. It would then be spelt out wherever it follows a word.
        for token in self._added_tokens_decoder.values():
            if token.special:
                token.__setstate__({"single_word": False})
        self._prefix = [self.bos_token_id] * bool(add_bos_token)
        self._suffix = [self.eos_token_id] * bool(add_eos_token)
        self.backend_tokenizer = _Pieces(self)

    def build_inputs_with_special_tokens(self, token_ids_0: Any, token_ids_1: Any = None) -> Any:
        return [*self._prefix, *token_ids_0, *self._suffix]

    def byte_vocabulary(self) -> "_ByteVocabulary":
        return _ByteVocabulary(self)


class _ByteVocabulary:
    """Each token's bytes, in the form that llguidance takes a tokenizer of an unknown kind."""

    def __init__(self, tokenizer: PieceTokenizer) -> None:
        model = tokenizer.sp_model
        self.eos_token_id, self.bos_token_id = tokenizer.eos_token_id, None
        self.special_token_ids = sorted({*tokenizer.all_special_ids})
        self.tokens = [b""] * (max(tokenizer.get_vocab().values()) + 1)
        for token_id in range(tokenizer.vocab_size):
            piece = model.id_to_piece(token_id)
            if model.is_byte(token_id):
                self.tokens[token_id] = bytes([int(piece[1:-1], 16)])
            elif token_id in self.special_token_ids or not model.is_control(token_id):
                self.tokens[token_id] = piece.replace("\u2581", " ").encode()
        self._ids = {
            data: i for i, data in enumerate(self.tokens) if i not in self.special_token_ids
        }
        self._longest = max(map(len, self._ids))

    def __call__(self, data: bytes) -> list[int]:
        """The longest tokens first. SentencePiece's own encoding may put a space in front."""
        token_ids = []
        while data:
            length = next((n for n in range(self._longest, 0, -1) if data[:n] in self._ids), 0)
            if not length:
                break
            token_ids.append(self._ids[data[:length]])
            data = data[length:]
        return token_ids


class _Pieces:
    """The two calls that Loraplex makes of a `tokenizers` back end.

    transformers' own decoding strips spaces, and leaves byte tokens spelt out.
    """

    def __init__(self, tokenizer: PieceTokenizer) -> None:
        self._model, self._added = tokenizer.sp_model, tokenizer.added_tokens_decoder
        self._size, self._options = tokenizer.vocab_size, tokenizer.sp_model_kwargs
        self._special = {
            *tokenizer.all_special_ids,
            *(i for i, t in self._added.items() if t.special),
        }
        self._frame = tokenizer.build_inputs_with_special_tokens([None])

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        skipped = self._special if skip_special_tokens else ()
        # An embedding may have rows to spare, which stand for no text.
        kept = (i for i in token_ids if i not in skipped and (i < self._size or i in self._added))
        return "".join(
            "".join(self._added[i].content for i in run) if added else self._model.decode(list(run))
            for added, run in groupby(kept, self._added.__contains__)
        )

    def to_str(self) -> str:
        proto = self._model.serialized_model_proto()
        return repr((proto, self._options, self._added, sorted(self._special), self._frame))
