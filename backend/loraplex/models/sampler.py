"""Chooses each row's next token from its logits, and scores tokens."""

import hashlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from loraplex.models.sampling_params import SamplingParams

# Below this, dividing by the temperature could overflow, and only the best token has any weight.
_GREEDY_BELOW = 1e-5


class Draw(NamedTuple):
    """What one row's choice depends on, besides its logits."""

    params: SamplingParams
    seed: str  # of this sample of this request
    token_ids: Sequence[int]  # the prompt and all that followed
    prompt_length: int
    banned: Collection[int]
    allowed: np.ndarray | None = None  # by its grammar: a bool for each token


class Candidate(NamedTuple):
    token_id: int
    logprob: float
    rank: int  # 1 for the likeliest


def choose_tokens(logits: torch.Tensor, draws: Sequence[Draw]) -> list[int | None]:
    """None for a row whose logits are not finite. `logits` is left as it is."""
    if adjusted := [row for row, draw in enumerate(draws) if _needs_adjusting(draw)]:
        logits = logits.clone()
        for row in adjusted:
            _adjust(logits[row], draws[row])
    tokens = _argmax(logits)
    # NaN counts as the largest value, so one look finds it.
    sound = logits.gather(1, tokens[:, None]).isfinite().flatten().tolist()
    rows = [i for i, d in enumerate(draws) if sound[i] and d.params.temperature >= _GREEDY_BELOW]
    if rows:
        tokens[rows] = _sample(logits[rows], [draws[row] for row in rows])
    return [token if ok else None for token, ok in zip(tokens.tolist(), sound, strict=True)]


def score_tokens(
    logits: torch.Tensor, token_ids: Sequence[int], counts: Sequence[int]
) -> list[list[Candidate]]:
    """For each row its own token, and then whichever others are among the `count` likeliest."""
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(token_ids, device=logits.device)[:, None])
    ranks = ((logprobs > own).sum(-1) + 1).tolist()
    top = logprobs.topk(min(max(counts), logits.shape[1]))
    rows = zip(
        token_ids, own.flatten().tolist(), top.indices.tolist(), top.values.tolist(), strict=True
    )
    scored = []
    for row, (token, logprob, ids, values) in enumerate(rows):
        others = (Candidate(ids[i], values[i], i + 1) for i in range(min(counts[row], len(ids))))
        scored.append(
            [Candidate(token, logprob, ranks[row]), *(c for c in others if c.token_id != token)]
        )
    return scored


def _argmax(logits: torch.Tensor) -> torch.Tensor:
    # On the CPU, NumPy's is vectorised and torch's is not.
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def _needs_adjusting(draw: Draw) -> bool:
    params = draw.params
    penalised = (
        params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    )
    return bool(penalised or params.logit_bias or draw.banned or draw.allowed is not None)


def _adjust(logits: torch.Tensor, draw: Draw) -> None:
    """Bias, penalties and bans, in place. Repetition counts the prompt, and the others do not."""
    params, device = draw.params, logits.device
    if params.logit_bias:
        biased, biases = (torch.from_numpy(array).to(device) for array in params.bias_arrays)
        logits[biased] += biases
    if params.repetition_penalty != 1:
        seen = torch.from_numpy(np.unique(draw.token_ids)).to(device)
        values, penalty = logits[seen], params.repetition_penalty
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    generated = draw.token_ids[draw.prompt_length :]
    if generated and (params.presence_penalty or params.frequency_penalty):
        ids, counts = np.unique(generated, return_counts=True)
        costs = (params.presence_penalty + params.frequency_penalty * counts).astype(np.float32)
        logits[torch.from_numpy(ids).to(device)] -= torch.from_numpy(costs).to(device)
    if draw.banned:
        logits[list(draw.banned)] = -1e30
    if draw.allowed is not None:
        logits.masked_fill_(~torch.from_numpy(draw.allowed).to(device), -torch.inf)


def _sample(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """Temperature, top_k, top_p and min_p in transformers' order, then one uniform number."""
    params = [draw.params for draw in draws]
    probs = (logits / logits.new_tensor([[p.temperature] for p in params])).softmax(-1)
    cut = [row for row, p in enumerate(params) if p.top_k > 0 or p.top_p < 1]
    if cut or any(p.min_p for p in params):
        floors = probs.amax(-1) * probs.new_tensor([p.min_p for p in params])
        if cut:
            floors[cut] = floors[cut].maximum(_least_kept(probs[cut], [params[i] for i in cut]))
        probs.masked_fill_(probs < floors[:, None], 0)
    # In fp32 a running sum near 1 would swallow the tail's small terms.
    sums = probs.cumsum(-1, dtype=torch.float64)
    points = sums[:, -1:] * sums.new_tensor([[_uniform(draw)] for draw in draws])
    return torch.searchsorted(sums, points, right=True).flatten().clamp_max(logits.shape[1] - 1)


def _least_kept(probs: torch.Tensor, params: Sequence[SamplingParams]) -> torch.Tensor:
    """Each row's smallest probability that top_k and top_p keep, sorting no more than it must."""
    vocab = probs.shape[1]
    limits = [min(p.top_k, vocab) if p.top_k > 0 else vocab for p in params]
    top_k = torch.tensor(limits, device=probs.device)[:, None]
    top_p = probs.new_tensor([[p.top_p] for p in params], dtype=torch.float64)
    width = min(vocab, max([256, *(limit for limit in limits if limit < vocab)]))
    while True:
        best = probs.topk(width).values
        sums = best.cumsum(-1, dtype=torch.float64)
        # top_p is a share of what top_k leaves.
        mass = torch.where(top_k < vocab, sums.gather(1, top_k.clamp_max(width) - 1), 1.0)
        last = (sums < top_p * mass).sum(-1, keepdim=True).minimum(top_k - 1)
        if width == vocab or int(last.max()) < width:
            return best.gather(1, last.clamp_max(width - 1)).flatten()
        width = min(vocab, width * 16)


def _uniform(draw: Draw) -> float:
    """A function of the seed and the position alone, so batching and preemption change nothing."""
    key = f"{draw.seed}:{len(draw.token_ids)}".encode()
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / 2**53
