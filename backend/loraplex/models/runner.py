"""Runs one step on the device: adapters in place, the forward pass, then tokens and scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import torch

from loraplex.kernels.batching import Run, build_batch
from loraplex.kernels.layout import PAGE_TOKENS, Pool
from loraplex.kernels.tiling import tile_adapter
from loraplex.models.decoder import Decoder
from loraplex.models.graphs import DecodeGraphs, replays_agree
from loraplex.models.sampler import Candidate, Draw, choose_tokens, score_tokens
from loraplex.models.sampling_params import SamplingParams

# Logits are made this many rows at a time: a whole step's would take gigabytes.
_LOGIT_ROWS = 256

T = TypeVar("T")


class Work(NamedTuple):
    """One sequence's part in a step."""

    run: Run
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
            hidden = decoder.forward(batch, self.pool)

        results = [Result() for _ in works]
        to_draw: list[tuple[int, Draw, Result]] = []
        to_score: list[tuple[int, int, int, Result]] = []
        row = 0
        for work, result in zip(works, results, strict=True):
            to_score += [(row + i, t, work.num_alternatives, result) for i, t in work.scored]
            row += len(work.run.token_ids)
            if work.draw is not None:
                to_draw.append((row - 1, work.draw, result))
        for draws in _slices(to_draw):
            self._draw(hidden, *zip(*draws, strict=True))
        for scores in _slices(to_score):
            self._score(hidden, *zip(*scores, strict=True))
        return results

    def warm_up(self) -> None:
        """Compiles every variant of every kernel on a GPU, so that no request waits for that.

        It scribbles on the first pages, so call it while the pool is empty.
        """
        config, kernels = self.decoder.config, self.decoder.kernels
        empty = tile_adapter({}, config.num_targets, self.pool.page)
        # With no blocks the LoRA kernels are launched, and find nothing to do.
        adapter = replace(empty.place(self.pool, []), max_blocks=1)
        for lengths in kernels.warm_up_steps:
            runs = [Run([0] * n, 0, [0] * -(-n // PAGE_TOKENS), adapter) for n in lengths]
            draw = Draw(SamplingParams(top_p=0.5, logprobs=1), "", [0], 1, ())
            self.run([Work(run, None if i else draw) for i, run in enumerate(runs)])
        if replays_agree(self.decoder, self.pool.page):
            self.graphs = DecodeGraphs(self.decoder, self.pool)

    def _draw(
        self,
        hidden: torch.Tensor,
        rows: Sequence[int],
        draws: Sequence[Draw],
        results: Sequence[Result],
    ) -> None:
        logits = self.decoder.logits(hidden if len(rows) == len(hidden) else hidden[list(rows)])
        wanted = []
        for i, token in enumerate(choose_tokens(logits, draws)):
            results[i].token_id, results[i].sound = token, token is not None
            if token is not None and (count := draws[i].params.logprobs) is not None:
                wanted.append((i, token, count))
        if wanted:
            indices, tokens, counts = zip(*wanted, strict=True)
            scored = score_tokens(logits[list(indices)], tokens, counts)
            for i, candidates in zip(indices, scored, strict=True):
                results[i].candidates = candidates

    def _score(
        self,
        hidden: torch.Tensor,
        rows: Sequence[int],
        token_ids: Sequence[int],
        counts: Sequence[int],
        results: Sequence[Result],
    ) -> None:
        logits = self.decoder.logits(hidden[list(rows)])
        scored, sound = score_tokens(logits, token_ids, counts), logits.isfinite().all(1).tolist()
        for result, candidates, is_sound in zip(results, scored, sound, strict=True):
            result.prompt_candidates.append(candidates)
            result.sound &= is_sound


def _slices(items: list[T]) -> Iterator[list[T]]:
    return (items[i : i + _LOGIT_ROWS] for i in range(0, len(items), _LOGIT_ROWS))
