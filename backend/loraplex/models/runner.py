"""Runs one step on the device: the forward pass, then tokens and scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from loraplex.kernels.batching import Run, build_batch
from loraplex.kernels.layout import PAGE_TOKENS, Pool
from loraplex.kernels.tiling import tile_adapter
from loraplex.models.adaptation import Adaptation, DeviceAdapter, Feature
from loraplex.models.decoder import Decoder
from loraplex.models.graphs import DecodeGraphs, replays_agree
from loraplex.models.sampler import Candidate, Draw, choose_tokens, score_tokens
from loraplex.models.sampling_params import SamplingParams

# Logits are made this many rows at a time: a whole step's would take gigabytes.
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


class Runner:
    def __init__(self, decoder: Decoder, pool: Pool) -> None:
        self.decoder = decoder
        self.pool = pool
        self.graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def run(self, works: Sequence[Work]) -> list[Result]:
        decoder, runs = self.decoder, [work.run for work in works]
        if self.graphs is not None and self.graphs.can_run(runs):
            hidden = self.graphs.forward(runs)
        else:
            batch = build_batch(runs, decoder.kernels, decoder.config.group_size)
            hidden = decoder.forward(decoder.embed(batch), batch, self.pool)

        results = [Result() for _ in works]
        to_draw: list[_Want] = []
        to_score: list[_Want] = []
        row = 0
        for work, result in zip(works, results, strict=True):
            to_score += [_Want(row + i, work, result, token) for i, token in work.scored]
            row += len(work.run.token_ids)
            if work.draw is not None:
                to_draw.append(_Want(row - 1, work, result))
        for logits, wants in self._logits(hidden, to_draw):
            _draw(logits, wants)
        for logits, wants in self._logits(hidden, to_score):
            _score(logits, wants)
        return results

    def warm_up(self) -> None:
        """Compiles every variant of every kernel on a GPU, so that no request waits for that.

        It scribbles on the first pages, so call it while the pool is empty.
        """
        config, kernels = self.decoder.config, self.decoder.kernels
        # With no tiles, every kernel is launched and finds nothing to do.
        empty = tile_adapter({}, config.num_targets, self.pool.page)
        draw = Draw(SamplingParams(top_p=0.5, logprobs=1), "", [0], 1, ())
        for features in (Feature.PROJECTIONS, ~Feature(0)):
            adapter = Adaptation(empty, features, config.vocab_size).place(self.pool, [])
            for lengths in kernels.warm_up_steps:
                runs = [Run([0] * n, 0, [0] * -(-n // PAGE_TOKENS), adapter) for n in lengths]
                self.run([Work(run, draw) for run in runs])
        if replays_agree(self.decoder, self.pool.page):
            self.graphs = DecodeGraphs(self.decoder, self.pool)

    def _logits(
        self, hidden: torch.Tensor, wants: list[_Want]
    ) -> Iterator[tuple[torch.Tensor, list[_Want]]]:
        """In groups that share a head matrix, and so a vocabulary."""
        by_head: dict[int, list[_Want]] = {}
        for want in wants:
            edit = want.work.run.adapter and want.work.run.adapter.head
            by_head.setdefault(id(edit.weight if edit else None), []).append(want)
        for group in by_head.values():
            for start in range(0, len(group), _LOGIT_ROWS):
                some = group[start : start + _LOGIT_ROWS]
                rows = hidden if len(some) == len(hidden) else hidden[[want.row for want in some]]
                adapters = [want.work.run.adapter for want in some]
                yield self.decoder.logits(rows, adapters, self.pool), some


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
