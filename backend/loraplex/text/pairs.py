"""Encodes one text or a pair as transformers does for a classifier, perhaps cut to a length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from loraplex.runtime.errors import InvalidArgumentError


class Encoding(NamedTuple):
    token_ids: list[int]
    types: Sequence[int] = ()  # which text each token is of, if the model is told
    offsets: Sequence[tuple[int, int]] = ()  # each token's characters in its text


def encode_texts(tokenizer: Any, texts: Sequence[str], limit: int | None) -> Encoding:
    """A call that asked transformers to truncate would turn that on for all its threads."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not hasattr(backend, "post_process"):
        if len(texts) > 1:
            raise InvalidArgumentError("this model's tokenizer does not encode pairs")
        return Encoding(tokenizer.encode(texts[0], add_special_tokens=True, verbose=False)[:limit])
    assert backend is not None
    parts = [backend.encode(text, add_special_tokens=False) for text in texts]
    if limit is not None:
        room = max(len(texts), limit - backend.num_special_tokens_to_add(len(texts) > 1))
        for part, length in zip(parts, _shares([len(own) for own in parts], room), strict=True):
            if len(part) > length:
                part.truncate(length, direction=tokenizer.truncation_side)
    whole = backend.post_process(*parts)
    has_types = "token_type_ids" in tokenizer.model_input_names
    return Encoding(whole.ids, whole.type_ids if has_types else (), whole.offsets)


def _shares(lengths: list[int], room: int) -> list[int]:
    """The longer text gives way first, and the second wins a tie."""
    if len(lengths) == 1:
        return [room]
    first, second = lengths
    shorter = min(first, second, room // 2)
    return [room - shorter, shorter] if first > second else [shorter, room - shorter]
