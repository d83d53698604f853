"""A prompt's pictures on their way from bytes to rows of the decoder's input."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from loraplex.adapters.selection import Selection
from loraplex.inputs.prompts import Prompt, too_long
from loraplex.kernels.batching import AXES
from loraplex.multimodal.cache import Encoded
from loraplex.multimodal.encoder import Encoder
from loraplex.text.processor import Pixels, Processor

# Stretches of a prompt whose embeddings are given: the first position, and the rows.
Spans = Sequence[tuple[int, torch.Tensor]]
Marks = Sequence[tuple[int, object]]  # see PrefixKeys


class Coordinates(NamedTuple):
    """Each token's position on every axis, for a model that lays its pictures out in a plane."""

    known: Sequence[Sequence[int]] = ()  # up to the end of the last picture. Empty without any
    following: int = 0  # the position of the text after those

    def between(self, start: int, end: int) -> list[Sequence[int]]:
        return self._span(start, end) if self.known else []

    def with_picture(self, start: int, own: torch.Tensor) -> "Coordinates":
        """`own` counts from zero."""
        placed = own + self.following + start - len(self.known)
        return Coordinates([*self._span(0, start), *placed.tolist()], int(placed.max()) + 1)

    def _span(self, start: int, end: int) -> list[Sequence[int]]:
        count, shift = len(self.known), self.following - len(self.known)
        return [
            *self.known[start:end],
            *((shift + i,) * AXES for i in range(max(start, count), end)),
        ]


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

    def ranges(self) -> Iterator[range]:
        """The positions of the tokens that stand for each picture. Call it after `process`."""
        own, added = self._prompt.placeholder_id, 0
        places = (i for i, token in enumerate(self._prompt.token_ids) if token == own)
        for place, key in zip(places, self._keys, strict=True):
            length = len((self._encoded.get(key) or self._pixels[key]).token_ids)
            yield range(place + added, place + added + length)
            added += length - 1

    def rows_in(self, token_ids: list[int]) -> tuple[range, ...]:
        """The stretches of the whole prompt whose embeddings the tower gives."""
        stretches, start = [], 0
        for is_row, run in groupby(token_ids, self._processor.row_id.__eq__):
            end = start + len(list(run))
            stretches += [range(start, end)] * is_row
            start = end
        return tuple(stretches)

    def encode(
        self, token_ids: list[int], owner: Hashable, is_wanted: Callable[[], bool]
    ) -> tuple[Spans, Marks, Coordinates]:
        """See Encoder.encode. The spans are views of the cache's rows."""
        if self._pixels:
            self._encoded |= self._encoder.encode(owner, self._pixels, self._terms, is_wanted)
        spans, marks, coordinates = [], [], Coordinates()
        for key, place in zip(self._keys, self.ranges(), strict=True):
            encoded, stretches = (
                self._encoded[key],
                self.rows_in(token_ids[place.start : place.stop]),
            )
            rows = encoded.rows.split([len(own) for own in stretches])
            spans += [(place.start + own.start, x) for own, x in zip(stretches, rows, strict=True)]
            marks.append((place.start + stretches[0].start, key))
            if encoded.coordinates is not None:
                coordinates = coordinates.with_picture(place.start, encoded.coordinates)
        return spans, marks, coordinates


def spans_within(spans: Spans, start: int, end: int) -> Spans:
    """The parts in positions [start, end), counted from `start`."""
    return [
        (max(first - start, 0), rows[max(start - first, 0) : end - first])
        for first, rows in spans
        if first < end and start < first + len(rows)
    ]
