"""Runs one step on the device: the forward pass, then tokens and scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from loraplex.kernels.batching import Run
from loraplex.models.adaptation import DeviceAdapter
from loraplex.models.forward import Forward
from loraplex.models.sampler import Candidate, Draw, choose_tokens, score_tokens
from loraplex.models.sampling_params import SamplingParams

# The most rows whose logits are made at once.
_LOGIT_ROWS = 256


class Work(NamedTuple):
    """A run of one sequence's tokens, and what is wanted from its logits."""

    run: Run[DeviceAdapter]
    draw: Draw | None  # if the run ends on the sequence's last token
    # Prompt tokens to score, as (index in the run of the token before, token id).
    scored: Sequence[tuple[int, int]] = ()
    num_alternatives: int = 0  # to list beside each of those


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


def run_step(forward: Forward, works: Sequence[Work]) -> list[Result]:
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

    def use(index: int, logits: torch.Tensor) -> None:
        action, wants = groups[index]
        action(logits, wants)

    rows = [[want.row for want in wants] for _, wants in groups]
    forward.run([work.run for work in works], rows, use)
    return results


def warm_up(forward: Forward) -> None:
    """The sampler's kernels too are loaded on first use."""
    draw = Draw(SamplingParams(top_p=0.5, logprobs=1), "", [0], 1, ())
    want = _Want(0, Work(Run([0], 0, [], None), draw), Result())
    forward.warm_up(lambda _, logits: _draw(logits, [want] * len(logits)))


def _by_head(wants: list[_Want]) -> Iterator[list[_Want]]:
    """In groups that share a head matrix, and so a vocabulary."""
    groups: dict[int, list[_Want]] = {}
    for want in wants:
        edit = want.work.run.adapter and want.work.run.adapter.head
        groups.setdefault(id(edit.weight if edit else None), []).append(want)
    for group in groups.values():
        for start in range(0, len(group), _LOGIT_ROWS):
            yield group[start : start + _LOGIT_ROWS]


def _draw(logits: torch.Tensor, wants: Sequence[_Want]) -> None:
    draws = [want.work.draw for want in wants if want.work.draw]
    wanted = []
    for i, token in enumerate(choose_tokens(logits, draws)):
        wants[i].result.token_id, wants[i].result.sound = token, token is not None
        if token is not None and (count := draws[i].params.logprobs) is not None:
            wanted.append((i, token, count))
    if wanted:
        indices, tokens, counts = zip(*wanted, strict=True)
        scored = score_tokens(logits[list(indices)], tokens, counts)
        for i, candidates in zip(indices, scored, strict=True):
            wants[i].result.candidates = candidates


def _score(logits: torch.Tensor, wants: Sequence[_Want]) -> None:
    counts = [want.work.num_alternatives for want in wants]
    scored = score_tokens(logits, [want.token_id for want in wants], counts)
    for want, candidates, sound in zip(
        wants, scored, logits.isfinite().all(1).tolist(), strict=True
    ):
        want.result.prompt_candidates.append(candidates)
        want.result.sound &= sound
