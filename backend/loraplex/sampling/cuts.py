"""Cuts off the tails of distributions, exactly as transformers' warpers do, but with no sort."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from loraplex.sampling.params import SamplingParams
from loraplex.sampling.transfers import upload

# Gets [rows, vocabulary] probabilities, which need not add up to 1, and the rows' params.
# It sets those that it cuts to 0. Ties at a cut are kept.
Cut = Callable[[torch.Tensor, Sequence[SamplingParams]], None]

_FEW = 256  # up to this top_k, torch's topk is the quickest way
_TOP_H_TOKENS = 100  # as in transformers
_DIGIT_BITS = 11  # so three digits span a float
_INFINITY_BITS = 0x7F800000


def cuts_of(params: SamplingParams) -> tuple[Cut, ...]:
    """In transformers' order."""
    is_few = 0 < params.top_k <= _FEW
    wanted = (
        (_top_h, params.top_h > 0),
        (_top_p_of_few, is_few),
        (_top_k, params.top_k > _FEW),
        (_top_p, params.top_p < 1 and not is_few),
        (_min_p, params.min_p > 0),
        (_typical, params.typical_p < 1),
        (_epsilon, 0 < params.epsilon_cutoff < 1),
        (_eta, 0 < params.eta_cutoff < 1),
    )
    return tuple(cut for cut, is_wanted in wanted if is_wanted)


def is_only_top_p(cuts: Sequence[Cut]) -> bool:
    return all(cut is _top_p for cut in cuts)


def _top_h(probs: torch.Tensor, params: Sequence[SamplingParams]) -> None:
    best = probs.topk(min(_TOP_H_TOKENS, probs.shape[1])).values
    entropies = torch.special.entr(best / _total(best)).cumsum(-1)
    count = (entropies <= entropies[:, -1:] * _column(probs, params, "top_h")).sum(-1, keepdim=True)
    _keep(probs, probs, best.gather(1, (count - 1).clamp_min(0)))


def _top_p_of_few(probs: torch.Tensor, params: Sequence[SamplingParams]) -> None:
    """top_k, and then top_p within the tokens that topk has sorted."""
    limits = [min(p.top_k, probs.shape[1]) for p in params]
    best, last = probs.topk(max(limits)).values, upload(limits, probs)[:, None] - 1
    _keep(probs, probs, best.gather(1, last))
    if any(p.top_p < 1 for p in params):
        # Rounding must not cut a row whose top_p is 1.
        shares = upload([[p.top_p if p.top_p < 1 else 2] for p in params], probs, np.float64)
        count = (best.cumsum(-1, dtype=torch.float64) < shares * _total(probs)).sum(-1, True)
        _keep(probs, probs, best.gather(1, count.minimum(last)))


def _top_k(probs: torch.Tensor, params: Sequence[SamplingParams]) -> None:
    counts = _column(probs, params, "top_k")
    _keep(probs, probs, least_kept(probs, torch.ones_like(probs), counts))


def _top_p(probs: torch.Tensor, params: Sequence[SamplingParams]) -> None:
    _keep(probs, probs, least_kept(probs, probs, _column(probs, params, "top_p") * _total(probs)))


def _min_p(probs: torch.Tensor, params: Sequence[SamplingParams]) -> None:
    _keep(probs, probs, _column(probs, params, "min_p") * probs.amax(-1, keepdim=True))


def _typical(probs: torch.Tensor, params: Sequence[SamplingParams]) -> None:
    """Keeps the tokens whose surprise is nearest the entropy."""
    probs /= _total(probs)
    nearness = probs.log().add_(_total(torch.special.entr(probs))).abs_().reciprocal_()
    _keep(probs, nearness, least_kept(nearness, probs, _column(probs, params, "typical_p")))


def _epsilon(probs: torch.Tensor, params: Sequence[SamplingParams]) -> None:
    floors = _column(probs, params, "epsilon_cutoff") * _total(probs)
    _keep(probs, probs, floors.minimum(probs.amax(-1, keepdim=True)))


def _eta(probs: torch.Tensor, params: Sequence[SamplingParams]) -> None:
    probs /= _total(probs)
    cutoffs, entropies = _column(probs, params, "eta_cutoff"), _total(torch.special.entr(probs))
    floors = cutoffs.minimum(cutoffs.sqrt() / entropies.exp())
    _keep(probs, probs, floors.minimum(probs.amax(-1, keepdim=True)))


def least_kept(keys: torch.Tensor, weights: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Each row's largest key such that it and the larger ones weigh at least the row's target.

    Keys are fp32 and not negative, so they are ordered as their bits are. A histogram of the
    weights by some of those bits shows which bucket has the answer, and the next looks inside it.
    """
    if not keys.is_cpu:
        return least_kept_in_batch(keys, weights, targets)
    rows = zip(
        keys.numpy().view(np.int32), weights.numpy(), targets.flatten().tolist(), strict=True
    )
    found = np.array([[_least_kept_in_row(*row)] for row in rows], np.int32)
    return torch.from_numpy(found.view(np.float32))


def least_kept_in_batch(
    keys: torch.Tensor, weights: torch.Tensor, targets: torch.Tensor
) -> torch.Tensor:
    """For a GPU: no shape and no branch depends on a value."""
    last, ascending = 2**_DIGIT_BITS - 1, ~keys.view(torch.int32)
    weights, found = weights.double(), torch.zeros_like(targets, dtype=torch.int64)
    for shift in (20, 9, 0):  # the last two digits overlap, and the sign is left out
        digits = (ascending >> shift).bitwise_and_(last).long()
        sums = weights.new_zeros(len(keys), last + 1).scatter_add_(1, digits, weights).cumsum(-1)
        targets = targets.minimum(sums[:, -1:])
        digit = (sums < targets).sum(-1, keepdim=True)
        found |= digit << shift
        if shift:
            targets = targets - sums.gather(1, (digit - 1).clamp_min(0)) * (digit > 0)
            weights.mul_(digits == digit)
    return (2**31 - 1 - found).int().view(torch.float32)


def _least_kept_in_row(bits: np.ndarray, weights: np.ndarray, target: float) -> int:
    """For the CPU: each round looks only at what the last one left."""
    # A model's distribution mostly has its weight in a few tokens near the top.
    if len(bits) > 4096:
        (near,) = np.nonzero(bits > max(int(bits.max()) - (12 << 23), 0))  # 12 powers of two
        if len(near) < len(bits) // 4 and weights[near].sum(dtype=np.float64) >= target:
            bits, weights = bits[near], weights[near]
    while 0 <= (low := int(bits.min())) < (high := int(bits.max())) <= _INFINITY_BITS:  # no NaN
        digits = (high - bits) >> max((high - low).bit_length() - _DIGIT_BITS, 0)
        sums = np.bincount(digits, weights).cumsum()
        digit = int(sums.searchsorted(min(sums[-1], target)))
        target -= sums[digit - 1] if digit else 0
        (inside,) = np.nonzero(digits == digit)
        bits, weights = bits[inside], weights[inside]
    return low


def _keep(probs: torch.Tensor, keys: torch.Tensor, floors: torch.Tensor) -> None:
    # On the CPU a comparison into floats is vectorised, and masked_fill is not.
    probs.mul_(torch.ge(keys, floors.float(), out=torch.empty_like(probs)))


def _total(values: torch.Tensor) -> torch.Tensor:
    return values.sum(-1, keepdim=True)


def _column(like: torch.Tensor, params: Sequence[SamplingParams], key: str) -> torch.Tensor:
    return upload([[getattr(p, key)] for p in params], like, np.float64)
