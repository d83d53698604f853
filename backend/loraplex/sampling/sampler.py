"""Chooses each row's next token from its logits, and scores tokens.

Nothing here reads a value from a GPU. Rows are grouped by what they ask for, so that no row pays
for another's keys, and a group is worked on a few rows at a time, which bounds the temporaries.
"""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch.nn.functional import pad

from loraplex.kernels.cpu import sampling
from loraplex.sampling.cuts import Cut, cuts_of, is_only_top_p
from loraplex.sampling.draw import Draw
from loraplex.sampling.penalties import adjust, needs_adjusting
from loraplex.sampling.transfers import upload

# The most logits in a slab of rows: few enough for a CPU's cache, and many for a GPU's launches.
_CPU_SLAB, _GPU_SLAB = 2**19, 2**23
_BLOCK = 128  # tokens. It divides most vocabularies

Kind = TypeVar("Kind", bound=Hashable)


class Scores(NamedTuple):
    """For some rows: each one's own token, and its likeliest tokens in order."""

    logprobs: torch.Tensor
    ranks: torch.Tensor  # 1 for the likeliest
    top_ids: torch.Tensor
    top_logprobs: torch.Tensor
    lowest: torch.Tensor  # of all the row's logprobs. It is finite if all the logits were


def choose_tokens(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """A row with a NaN gets a token whose logit is NaN. `logits` is left as it is."""
    kinds = [
        (row, (None if draw.params.is_greedy else cuts_of(draw.params), needs_adjusting(draw)))
        for row, draw in enumerate(draws)
        if not draw.params.is_greedy or needs_adjusting(draw)
    ]
    none_is_plain = len(kinds) == len(draws)
    tokens = upload([0] * len(draws), logits) if none_is_plain else _argmax(logits)
    for (cuts, _), rows in _slabs(logits, kinds):
        index, own = upload(rows, logits), [draws[row] for row in rows]
        slab = logits.index_select(0, index)
        adjust(slab, own)
        if cuts is None:
            chosen = _argmax(slab)
        elif slab.is_cpu and is_only_top_p(cuts):
            chosen = _sample_in_kernel(slab, own, logits, rows)
        else:
            chosen = _sample(slab, own, cuts)
        tokens.index_copy_(0, index, chosen)
    return tokens


def score_tokens(
    logits: torch.Tensor, token_ids: torch.Tensor, counts: Sequence[int | None]
) -> Iterator[tuple[list[int], Scores]]:
    """Some rows at a time, with at least `count` of the likeliest. None skips a row."""
    sizes = [(row, count.bit_length()) for row, count in enumerate(counts) if count is not None]
    for _, rows in _slabs(logits, sizes):
        index = upload(rows, logits)
        logprobs = logits.index_select(0, index).log_softmax(-1)
        own = logprobs.gather(1, token_ids.index_select(0, index)[:, None])
        top = logprobs.topk(min(max(counts[row] or 0 for row in rows), logits.shape[1]))
        lowest = logprobs.amin(-1)
        ranks = logprobs.gt_(own).sum(-1).long() + 1
        yield rows, Scores(own.flatten(), ranks, top.indices, top.values, lowest)


def _slabs(
    logits: torch.Tensor, kinds: Iterable[tuple[int, Kind]]
) -> Iterator[tuple[Kind, list[int]]]:
    groups: dict[Kind, list[int]] = {}
    for row, kind in kinds:
        groups.setdefault(kind, []).append(row)
    for kind, rows in groups.items():
        size = max(1, (_CPU_SLAB if logits.is_cpu else _GPU_SLAB) // logits.shape[1])
        for start in range(0, len(rows), size):
            yield kind, rows[start : start + size]


def _argmax(logits: torch.Tensor) -> torch.Tensor:
    """NaN counts as the largest value. On the CPU, NumPy's is vectorised and torch's is not."""
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def _sample(logits: torch.Tensor, draws: Sequence[Draw], cuts: Sequence[Cut]) -> torch.Tensor:
    """Temperature, the cuts, then one uniform number. It overwrites `logits`."""
    params = [draw.params for draw in draws]
    probs = logits.div_(upload([[p.temperature] for p in params], logits, np.float32)).softmax(-1)
    for cut in cuts:
        cut(probs, params)
    # A block first and then a token in it, since a running sum of all the tokens is slow.
    spare = -probs.shape[1] % _BLOCK
    blocks = (pad(probs, (0, spare)) if spare else probs).view(len(probs), -1, _BLOCK)
    points = upload([[_uniform(draw)] for draw in draws], logits, np.float64)
    block, points = _locate(blocks.sum(-1), points)
    inside, _ = _locate(blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0], points)
    return torch.where(points.isnan()[:, 0], _argmax(logits), (block * _BLOCK + inside)[:, 0])


def _sample_in_kernel(
    slab: torch.Tensor, draws: Sequence[Draw], logits: torch.Tensor, rows: Sequence[int]
) -> torch.Tensor:
    """As `_sample`. The slab is a copy of those rows of the logits."""
    settings = [(own.params.temperature, own.params.top_p, _uniform(own)) for own in draws]
    tokens = sampling.sample(slab.numpy(), np.array(settings, float), torch.get_num_threads())
    for i in np.flatnonzero(tokens == sampling.NO_TOKEN):
        tokens[i] = logits[rows[i]].argmax()
    return torch.from_numpy(tokens)


def _locate(weights: torch.Tensor, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With each row's weights laid from 0 to 1: which one its point is in, and how far into it."""
    # In fp32 a running sum near 1 would swallow the tail's small terms.
    sums = weights.cumsum(-1, dtype=torch.float64)
    points = points.clamp(0, 1 - 1e-12) * sums[:, -1:]
    index = torch.searchsorted(sums, points, right=True).clamp_max(weights.shape[1] - 1)
    return index, 1 - (sums.gather(1, index) - points) / weights.gather(1, index)


def _uniform(draw: Draw) -> float:
    """A function of the seed and the position alone, so batching and preemption change nothing."""
    key = f"{draw.seed}:{draw.position}".encode()
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / 2**53
