"""Runs one step on the device: the forward pass, then tokens and scores."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch

from loraplex.kernels.batching import Run
from loraplex.layers.adaptation import DeviceAdapter
from loraplex.runner.model_runner import ModelRunner
from loraplex.sampling.draw import Draw
from loraplex.sampling.params import SamplingParams
from loraplex.sampling.sampler import choose_tokens, score_tokens
from loraplex.sampling.transfers import download, upload

# The most rows whose logits are made at once.
_LOGIT_ROWS = 256


class Work(NamedTuple):
    """A run of one sequence's tokens, and what is wanted from its logits."""

    run: Run[DeviceAdapter]
    draw: Draw | None  # if the run ends on the sequence's last token
    # Prompt tokens to score, as (index in the run of the token before, token id).
    scored: Sequence[tuple[int, int]] = ()
    num_alternatives: int = 0  # to list beside each of those


class Candidate(NamedTuple):
    token_id: int
    logprob: float
    rank: int  # 1 for the likeliest


@dataclass
class Result:
    sound: bool = True  # false if the logits were not finite
    token_id: int | None = None
    candidates: list[Candidate] | None = None  # for that token, if logprobs were asked for
    prompt_candidates: list[list[Candidate]] = field(default_factory=list)


class _Want(NamedTuple):
    """A row of the step whose logits are needed."""

    row: int
    work: Work
    result: Result
    token_id: int = 0  # to score


class _Pending(NamedTuple):
    """Tensors on the device, and what puts their values into results."""

    tensors: Sequence[torch.Tensor]
    take: Callable[..., None]


def run_step(forward: ModelRunner, works: Sequence[Work]) -> list[Result]:
    """Reads from the device once, when all its work is queued."""
    results = [Result() for _ in works]
    to_draw: list[_Want] = []
    to_score: list[_Want] = []
    row = 0
    for work, result in zip(works, results, strict=True):
        to_score += [_Want(row + i, work, result, token) for i, token in work.scored]
        row += len(work.run.token_ids)
        if work.draw is not None:
            to_draw.append(_Want(row - 1, work, result))
    groups = [(_draw, wants) for wants in _by_head(to_draw)]
    groups += [(_score, wants) for wants in _by_head(to_score)]
    pending: list[_Pending] = []

    def use(index: int, logits: torch.Tensor) -> None:
        action, wants = groups[index]
        pending.extend(action(logits, wants))

    rows = [[want.row for want in wants] for _, wants in groups]
    forward.run([work.run for work in works], rows, use)
    values = iter(download([tensor for each in pending for tensor in each.tensors]))
    for tensors, take in pending:
        take(*islice(values, len(tensors)))
    return results


def warm_up(forward: ModelRunner) -> None:
    """The sampler's kernels too are loaded on first use."""

    def use(_: int, logits: torch.Tensor) -> None:
        for top_k in (0, 2):
            params = SamplingParams(top_k=top_k, top_p=0.5, repetition_penalty=2, logprobs=1)
            work = Work(Run([0], 0, [], None), Draw(params, "", [0], 1, [0]))
            _draw(logits[:2], [_Want(0, work, Result())] * len(logits[:2]))

    forward.warm_up(use)


def _by_head(wants: list[_Want]) -> Iterator[list[_Want]]:
    """In groups that share a head matrix, and so a vocabulary."""
    groups: dict[int, list[_Want]] = {}
    for want in wants:
        edit = want.work.run.adapter and want.work.run.adapter.head
        groups.setdefault(id(edit.weight if edit else None), []).append(want)
    for group in groups.values():
        for start in range(0, len(group), _LOGIT_ROWS):
            yield group[start : start + _LOGIT_ROWS]


def _draw(logits: torch.Tensor, wants: Sequence[_Want]) -> list[_Pending]:
    draws = [want.work.draw for want in wants if want.work.draw]
    tokens = choose_tokens(logits, draws)

    def take(token_ids: list[int], own_logits: list[list[float]]) -> None:
        for want, token, (logit,) in zip(wants, token_ids, own_logits, strict=True):
            want.result.sound = math.isfinite(logit)
            want.result.token_id = token if want.result.sound else None

    def take_scores(row: int, scores: Sequence[Any]) -> None:
        result, count = wants[row].result, draws[row].params.logprobs or 0
        if result.token_id is not None:
            result.candidates = _candidates(result.token_id, count, *scores[:-1])

    counts = [draw.params.logprobs for draw in draws]
    chosen = _Pending((tokens, logits.gather(1, tokens[:, None])), take)
    return [chosen, *_scores(logits, tokens, counts, take_scores)]


def _score(logits: torch.Tensor, wants: Sequence[_Want]) -> list[_Pending]:
    def take_scores(row: int, scores: Sequence[Any]) -> None:
        _, work, result, token = wants[row]
        result.prompt_candidates.append(_candidates(token, work.num_alternatives, *scores[:-1]))
        result.sound &= math.isfinite(scores[-1])

    tokens = upload([want.token_id for want in wants], logits)
    return _scores(logits, tokens, [want.work.num_alternatives for want in wants], take_scores)


def _scores(
    logits: torch.Tensor,
    token_ids: torch.Tensor,
    counts: Sequence[int | None],
    take_row: Callable[[int, Sequence[Any]], None],
) -> list[_Pending]:
    """`take_row` gets each row that has a count, with its values of the fields of Scores."""

    def take(rows: list[int], *columns: list[Any]) -> None:
        for row, *scores in zip(rows, *columns, strict=True):
            take_row(row, scores)

    scored = score_tokens(logits, token_ids, counts)
    return [_Pending(scores, partial(take, rows)) for rows, scores in scored]


def _candidates(
    token: int, count: int, logprob: float, rank: int, ids: list[int], logprobs: list[float]
) -> list[Candidate]:
    """The token itself, and then whichever others are among the `count` likeliest."""
    top = map(Candidate, ids[:count], logprobs, range(1, count + 1))
    return [Candidate(token, logprob, rank), *(other for other in top if other.token_id != token)]
