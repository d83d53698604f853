"""Changes a row's logits before its token is chosen: biases, penalties, bans and the grammar."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from loraplex.sampling.draw import Draw, History
from loraplex.sampling.transfers import upload
from loraplex.sampling.values import MAX_SEQUENCE_TOKENS

# Both are finite, so that a token is left when a grammar allows no other. Ending too early is
# then the lesser evil.
_TOO_EARLY, _BANNED = -1e30, -2e30
# The logarithm of the largest factor of exponential_decay_length_penalty, which would overflow.
_LARGEST_DECAY = 25


def needs_adjusting(draw: Draw) -> bool:
    is_restricted = draw.too_early or draw.forced or draw.allowed is not None
    return draw.params.is_penalised or bool(is_restricted)


def adjust(logits: torch.Tensor, draws: Sequence[Draw]) -> None:
    """In place, with the effect of transformers' logits processors in their order."""
    rows = [
        (row, logits[row], draw, draw.history or History())
        for row, draw in enumerate(draws)
        if needs_adjusting(draw)
    ]
    for _, own, draw, _ in rows:
        _add_biases(own, draw)
        _favour_the_prompt(own, draw)
    _penalise_repeats(logits, [(row, draw, history) for row, _, draw, history in rows])
    for _, own, draw, history in rows:
        if draw.forced:
            _fill(own.fill_(-torch.inf), [*draw.forced], 0)
        else:
            _favour_the_end(own, draw)
            _fill(own, [*draw.too_early], _TOO_EARLY)
        for token_ids in _bans(draw, history):
            _fill(own, token_ids, _BANNED)
        if draw.allowed is not None:
            own.masked_fill_(upload(~draw.allowed, own, bool), -torch.inf)


def is_banned(draw: Draw, token_id: int) -> bool:
    return any(token_id in token_ids for token_ids in _bans(draw, draw.history or History()))


def _add_biases(logits: torch.Tensor, draw: Draw) -> None:
    params = draw.params
    found = [params.bias_arrays] if params.logit_bias else []
    if params.sequence_bias:
        found += params.sequence_bias.endings.after(draw.last(MAX_SEQUENCE_TOKENS))
    for token_ids, biases in found:
        known = token_ids < len(logits)
        index = upload(token_ids[known], logits)
        logits.index_add_(0, index, upload(biases[known], logits, np.float32))


def _favour_the_prompt(logits: torch.Tensor, draw: Draw) -> None:
    if (penalty := 1 / draw.params.encoder_repetition_penalty) != 1:
        if (prompt := draw.source) is None:
            distinct, _, count = (draw.history or History()).counts(draw)
            prompt = distinct[:count]
        index = upload(np.unique(prompt), logits)
        own = logits.index_select(0, index)
        logits.index_copy_(0, index, torch.where(own > 0, own / penalty, own * penalty))


def _penalise_repeats(logits: torch.Tensor, rows: Sequence[tuple[int, Draw, History]]) -> None:
    """For all the rows at once. Repetition counts the prompt, and presence and frequency do not."""
    places, counts, keys = [], [], []
    for row, draw, history in rows:
        params = draw.params
        own = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
        if own != (1, 0, 0):
            distinct, generated, _ = history.counts(draw)
            places.append(distinct + row * logits.shape[1])
            counts.append(generated)
            keys.append(own)
    if not keys:
        return
    penalties, presence, frequency = np.repeat(keys, [*map(len, counts)], 0).T
    times, seen = np.concatenate(counts), upload(np.concatenate(places), logits)
    by, costs = upload([penalties, presence * (times > 0) + frequency * times], logits, np.float32)
    values = logits.view(-1).index_select(0, seen)
    logits.view(-1).index_copy_(0, seen, torch.where(values > 0, values / by, values * by) - costs)


def _favour_the_end(logits: torch.Tensor, draw: Draw) -> None:
    if not (decay := draw.params.exponential_decay_length_penalty):
        return
    if (excess := draw.position - draw.prompt_length - decay[0]) > 0:
        gain = math.expm1(min(excess * math.log(decay[1]), _LARGEST_DECAY))
        ends = upload([i for i in draw.params.eos_token_id if i < len(logits)], logits)
        logits.index_add_(0, ends, logits.index_select(0, ends).abs_(), alpha=gain)


def _bans(draw: Draw, history: History) -> Iterator[np.ndarray]:
    params = draw.params
    if params.suppress_tokens:
        yield params.suppress_tokens.array
    # A forced first token is not yet the beginning.
    begin = draw.prompt_length + (draw.prompt_length == 1 and bool(params.forced_bos_token_id))
    if params.begin_suppress_tokens and draw.position == begin:
        yield params.begin_suppress_tokens.array
    if draw.forced:  # which overrides the rest
        return
    if params.bad_words_ids:
        for token_ids, _ in params.bad_words_ids.endings.after(draw.last(MAX_SEQUENCE_TOKENS)):
            yield token_ids
    if 0 < (size := params.no_repeat_ngram_size) <= draw.position:
        yield _repeaters(tokens := history.tokens(draw), tokens, size)
    if 0 < (size := params.encoder_no_repeat_ngram_size) <= draw.position + 1:
        tokens = history.tokens(draw)
        yield _repeaters(
            tokens, tokens[: draw.prompt_length] if draw.source is None else draw.source, size
        )


def _repeaters(tokens: np.ndarray, earlier: np.ndarray, size: int) -> np.ndarray:
    """The tokens after `tokens` that would repeat an n-gram of that size from `earlier`."""
    if size == 1:
        return earlier.copy()
    lasts = np.flatnonzero(earlier[size - 2 : -1] == tokens[-1]) + size - 1
    for back in range(2, size):
        if len(lasts):
            lasts = lasts[earlier[lasts - back] == tokens[-back]]
    return earlier[lasts]


def _fill(logits: torch.Tensor, token_ids: np.ndarray | list[int], value: float) -> None:
    """An id outside the vocabulary stands for no token."""
    if len(token_ids):
        token_ids = np.asarray(token_ids)
        logits.index_fill_(0, upload(token_ids[token_ids < len(logits)], logits), value)
