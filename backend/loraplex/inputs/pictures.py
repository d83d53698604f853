"""A prompt's pictures on their way from bytes to rows of the decoder's input."""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

import torch

from loraplex.adapters.selection import Selection
from loraplex.inputs.prompts import Prompt, too_long
from loraplex.multimodal.cache import Encoded
from loraplex.multimodal.encoder import Encoder
from loraplex.text.processor import Pixels, Processor

# Stretches of a prompt whose embeddings are given: the first position, and the rows.
Spans = Sequence[tuple[int, torch.Tensor]]
Marks = Sequence[tuple[int, object]]  # see PrefixKeys


class Pictures:
    """Call `process`, check the prompt that it gives, and only then pay for `encode`."""

    def __init__(
        self,
        prompt: Prompt,
        processor: Processor,
        selection: Selection | None,
        encoder: Encoder,
        salt: str,
    ) -> None:
        self._prompt, self._processor, self._encoder = prompt, processor, encoder
        towers = [(a, weight) for a, weight in (selection.terms if selection else ()) if a.tower]
        self._terms = [(adapter.tower, weight) for adapter, weight in towers if adapter.tower]
        # Adapters that leave the tower alone share the base model's entries.
        how = (
            salt,
            processor.fingerprint,
            *((adapter.digest, weight) for adapter, weight in towers),
        )
        self._keys: list[Hashable] = [(picture.digest, how) for picture in prompt.pictures]
        found = ((key, encoder.cache.get(key)) for key in self._keys)
        self._encoded: dict[Hashable, Encoded] = {key: value for key, value in found if value}
        self._pixels: dict[Hashable, Pixels] = {}

    @property
    def are_cached(self) -> bool:
        return all(key in self._encoded for key in self._keys)

    def process(self, limit: int) -> list[int]:
        """The whole prompt. It stops at `limit` tokens, which bounds the pixels in memory."""
        stand_ins: list[list[int]] = []
        for key, picture in zip(self._keys, self._prompt.pictures, strict=True):
            if sum(map(len, stand_ins)) > limit:
                raise too_long(limit)
            if key not in self._encoded and key not in self._pixels:
                self._pixels[key] = self._processor(picture.decode())
            stand_ins.append((self._encoded.get(key) or self._pixels[key]).token_ids)
        return self._prompt.expand(stand_ins)

    def encode(
        self, token_ids: list[int], owner: Hashable, is_wanted: Callable[[], bool]
    ) -> tuple[Spans, Marks]:
        """See Encoder.encode. The spans are views of the cache's rows."""
        if self._pixels:
            self._encoded |= self._encoder.encode(owner, self._pixels, self._terms, is_wanted)
        places = (i for i, token in enumerate(token_ids) if token == self._prompt.placeholder_id)
        spans, marks = [], []
        for key in self._keys:
            rows = self._encoded[key].rows
            # Along consecutive positions, the distance from row to position stays the same.
            shifts, first = [next(places) - row for row in range(len(rows))], 0
            marks.append((shifts[0], key))
            for shift, run in groupby(shifts):
                end = first + len(list(run))
                spans.append((first + shift, rows[first:end]))
                first = end
        return spans, marks


def spans_within(spans: Spans, start: int, end: int) -> Spans:
    """The parts in positions [start, end), counted from `start`."""
    return [
        (max(first - start, 0), rows[max(start - first, 0) : end - first])
        for first, rows in spans
        if first < end and start < first + len(rows)
    ]
