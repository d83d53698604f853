"""Heads: what a request wants from its rows of a step. Each request chooses its own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch

from loraplex.sampling.draw import Draw
from loraplex.sampling.sampler import choose_tokens, score_tokens
from loraplex.sampling.transfers import upload


class Pending(NamedTuple):
    """Results that are still on the device. `store` will get each tensor as nested lists."""

    tensors: Sequence[torch.Tensor]
    store: Callable[..., None]


class Head(ABC):
    """An object serves one run of tokens in one step, and holds its results once collected."""

    # Whether `launch` gets logits, [rows, vocabulary]. If not, it gets [rows, hidden].
    reads_logits: ClassVar[bool] = True
    # Set when the step is collected. If it is false, the head's results mean nothing.
    is_finite = True

    def __init__(self, rows: Sequence[int]) -> None:
        self.rows = rows  # those that it reads, counted from the start of its run

    @classmethod
    @abstractmethod
    def launch(cls, values: torch.Tensor, readers: Sequence[tuple[Self, int]]) -> list[Pending]:
        """Queues the device's work for many heads of this class, and does not wait for it.

        `readers` has an entry for each row of `values`: the head, and an index into its `rows`.
        A head's rows come in order, but their logits may be spread over several calls.
        """


class Candidate(NamedTuple):
    token_id: int
    logprob: float
    rank: int  # 1 for the likeliest


class NextToken(Head):
    """Samples the token that follows the run."""

    token_id: int | None = None
    candidates: list[Candidate] | None = None  # if the request asked for logprobs
    _tokens: torch.Tensor
    _index: int

    def __init__(self, row: int, draw: Draw) -> None:
        super().__init__((row,))
        self.draw = draw

    @property
    def queued_token(self) -> torch.Tensor:
        """On the device, from its launch on."""
        return self._tokens[self._index]

    @classmethod
    def launch(cls, values: torch.Tensor, readers: Sequence[tuple[Self, int]]) -> list[Pending]:
        heads = [head for head, _ in readers]
        tokens = choose_tokens(values, [head.draw for head in heads])
        counts = [head.draw.params.logprobs for head in heads]
        for index, head in enumerate(heads):
            head._tokens, head._index = tokens, index

        def store_tokens(token_ids: list[int], own_logits: list[list[float]]) -> None:
            for head, token, (logit,) in zip(heads, token_ids, own_logits, strict=True):
                head.is_finite = math.isfinite(logit)
                head.token_id = token if head.is_finite else None

        def store_scores(row: int, scores: Sequence[Any]) -> None:
            if (token := heads[row].token_id) is not None:
                heads[row].candidates = _candidates(token, counts[row] or 0, *scores[:-1])

        chosen = Pending((tokens, values.gather(1, tokens[:, None])), store_tokens)
        return [chosen, *_launch_scores(values, tokens, counts, store_scores)]


class PromptScores(Head):
    """Scores prompt tokens. Row `rows[i]` is the one that predicts `token_ids[i]`."""

    def __init__(
        self, rows: Sequence[int], token_ids: Sequence[int], num_alternatives: int
    ) -> None:
        super().__init__(rows)
        self.token_ids, self.num_alternatives = token_ids, num_alternatives
        self.candidates: list[list[Candidate]] = []  # for each token

    @classmethod
    def launch(cls, values: torch.Tensor, readers: Sequence[tuple[Self, int]]) -> list[Pending]:
        token_ids = [head.token_ids[index] for head, index in readers]
        counts = [head.num_alternatives for head, _ in readers]

        def store_scores(row: int, scores: Sequence[Any]) -> None:
            head, _ = readers[row]
            head.candidates.append(_candidates(token_ids[row], counts[row], *scores[:-1]))
            head.is_finite &= math.isfinite(scores[-1])

        return _launch_scores(values, upload(token_ids, values), counts, store_scores)


class ReadStates(Head):
    """Hands its rows' hidden states to `use`, and fetches the matrices that this returns."""

    reads_logits = False

    def __init__(self, rows: range, use: Callable[[torch.Tensor], list[torch.Tensor]]) -> None:
        super().__init__(rows)
        self.use = use
        self.results: list[list[list[float]]] = []

    @classmethod
    def launch(cls, values: torch.Tensor, readers: Sequence[tuple[Self, int]]) -> list[Pending]:
        heads = [head for head, index in readers if index == 0]
        pending = []
        for head, own in zip(heads, values.split([len(x.rows) for x in heads]), strict=True):
            if results := head.use(own.clone()):
                pending.append(Pending([results[0].isfinite().all(), *results], head._store))
        return pending

    def _store(self, is_finite: bool, *results: list[list[float]]) -> None:
        self.is_finite, self.results = is_finite, list(results)


def _launch_scores(
    logits: torch.Tensor,
    token_ids: torch.Tensor,
    counts: Sequence[int | None],
    store_row: Callable[[int, Sequence[Any]], None],
) -> list[Pending]:
    """Scores the rows that have a count. `store_row` gets a row and its fields of `Scores`."""

    def store(rows: list[int], *columns: list[Any]) -> None:
        for row, *scores in zip(rows, *columns, strict=True):
            store_row(row, scores)

    scored = score_tokens(logits, token_ids, counts)
    return [Pending(scores, partial(store, rows)) for rows, scores in scored]


def _candidates(
    token: int, count: int, logprob: float, rank: int, ids: list[int], logprobs: list[float]
) -> list[Candidate]:
    """The token itself, and then whichever others are among the `count` likeliest."""
    top = map(Candidate, ids[:count], logprobs, range(1, count + 1))
    return [Candidate(token, logprob, rank), *(other for other in top if other.token_id != token)]
