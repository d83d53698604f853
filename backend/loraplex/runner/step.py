"""One step on the device: `launch` queues the forward pass and the heads, and `collect` waits."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import torch

from loraplex.kernels.batching import Run
from loraplex.layers.adaptation import DeviceAdapter
from loraplex.runner.heads import Head, NextToken, Pending
from loraplex.runner.model_runner import ModelRunner
from loraplex.sampling.draw import Draw
from loraplex.sampling.params import SamplingParams
from loraplex.sampling.transfers import Download

# The most rows whose logits are made at once. A whole step's could take gigabytes.
_LOGIT_ROWS = 256


class Work(NamedTuple):
    """A run of one sequence's tokens, and the heads that read its rows."""

    run: Run[DeviceAdapter]
    heads: Sequence[Head] = ()

    @property
    def is_finite(self) -> bool:
        return all(head.is_finite for head in self.heads)


class LaunchedStep(NamedTuple):
    pending: Sequence[Pending]
    download: Download

    def collect(self) -> None:
        """Reads all results from the device in one copy, and stores them in their heads."""
        values = iter(self.download.wait())
        for tensors, store in self.pending:
            store(*islice(values, len(tensors)))


class _HeadCall(NamedTuple):
    """One call of `Head.launch`."""

    kind: type[Head]
    rows: list[int]  # of the step
    readers: list[tuple[Any, int]]


def launch(
    runner: ModelRunner,
    works: Sequence[Work],
    around_heads: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> LaunchedStep:
    """Never waits for a GPU. Each launch of heads runs inside `around_heads`, for timing."""
    calls = _group_heads(works)
    on_logits = [call for call in calls if call.kind.reads_logits]
    pending: list[Pending] = []

    def launch_heads(call: _HeadCall, values: torch.Tensor) -> None:
        with around_heads():
            pending.extend(call.kind.launch(values, call.readers))

    hidden = runner.run(
        [work.run for work in works],
        [call.rows for call in on_logits],
        lambda index, logits: launch_heads(on_logits[index], logits),
    )
    for call in calls:
        if not call.kind.reads_logits:
            launch_heads(call, hidden[call.rows])
    return LaunchedStep(pending, Download([tensor for each in pending for tensor in each.tensors]))


def warm_up(runner: ModelRunner) -> None:
    """As ModelRunner.warm_up, and also for the sampler's kernels, which load on first use."""

    def use(_: int, logits: torch.Tensor) -> None:
        for top_k in (0, 2):
            params = SamplingParams(top_k=top_k, top_p=0.5, repetition_penalty=2, logprobs=1)
            head = NextToken(0, Draw(params, "", [0], 1, [0]))
            NextToken.launch(logits[:2], [(head, 0)] * len(logits[:2]))

    runner.warm_up(use)


def _group_heads(works: Sequence[Work]) -> list[_HeadCall]:
    """Groups the rows by their head's class. Rows of logits must also share an LM head matrix."""
    groups: dict[tuple[type[Head], int], list[_HeadCall]] = {}
    first_row = 0
    for run, heads in works:
        own_matrix = run.adapter.head.weight if run.adapter and run.adapter.head else None
        for head in heads:
            kind = type(head)
            calls = groups.setdefault((kind, id(own_matrix) if kind.reads_logits else 0), [])
            for index, row in enumerate(head.rows):
                if not calls or (kind.reads_logits and len(calls[-1].rows) == _LOGIT_ROWS):
                    calls.append(_HeadCall(kind, [], []))
                calls[-1].rows.append(first_row + row)
                calls[-1].readers.append((head, index))
        first_row += len(run.token_ids)
    return [call for calls in groups.values() for call in calls]
