"""A step on the GPU back end reads from the device once, at its end.

Tensors on torch's meta device have no values, so any other attempt to read one raises.
"""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import KernelInterface

from loraplex.adapters.peft.files import Stamp
from loraplex.adapters.peft.reader import AdapterReader
from loraplex.adapters.peft.readouts import ReadoutReader
from loraplex.adapters.peft.text import TextReader
from loraplex.kernels.batching import Run
from loraplex.runner.heads import NextToken, PromptScores
from loraplex.runner.model_runner import ModelRunner
from loraplex.runner.step import Work, launch
from loraplex.sampling.draw import Draw
from loraplex.sampling.params import CUTS, PENALTIES, SamplingParams, parse_sampling
from loraplex.text.tokenizer import TextRules
from tests.support.engines import load_on_meta

EVERY_KEY = dict.fromkeys(CUTS, 0.5) | {
    "top_k": 300,
    "logprobs": 3,
    "logit_bias": {7: 1},
    "presence_penalty": 1,
    "sequence_bias": [[[6, 7], 1]],
    "bad_words_ids": [[6, 7]],
    "exponential_decay_length_penalty": [0, 2],
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty"], 2),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 1),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens"], 8),
}
KEYS = [{"temperature": 0}, {"logprobs": 0}, {"top_k": 5, "top_p": 0.5}, EVERY_KEY]


class Reads(TorchDispatchMode):
    """Lets copies to the host through, as ones, and notes each operation on the device."""

    def __init__(self):
        super().__init__()
        self.log = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            is_read = kwargs.get("device") == torch.device("cpu")
            self.log.append("read" if is_read else "work")
            if is_read:
                return torch.ones(args[0].shape, dtype=args[0].dtype)
        return operation(*args, **kwargs)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_whole_step_reads_from_the_device_once(variants, monkeypatch, quantize):
    launches = []
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda kernel, grid: lambda *_, **__: launches.append(grid)
    )
    names = ["ends-dora", "saved-norms", "tokens"]
    tiny = variants("gemma3", names)
    rank, checkpoint = load_on_meta(tiny.model, quantize)
    runner, texts = ModelRunner(rank), TextReader(tiny.model, TextRules.read(tiny.model))
    heads = ReadoutReader(tiny.model, rank.spec, lambda: checkpoint)
    parts = (rank.spec, [rank.shard], lambda: checkpoint, rank.kernels, texts, heads)
    reader = AdapterReader("", *parts)
    runs = [Run([5], 3, [0] * 8, None)]
    for folder in (tiny.adapters / name for name in [*names, "full"]):
        adapter = runner.place(reader.read(folder, Stamp.of(folder)).adaptation, range(500))
        runs.append(Run([5, 6], 0, [0] * 8, adapter))

    assert EVERY_KEY.keys() >= set(PENALTIES)
    works, allowed = [], np.ones(rank.spec.vocab_size, bool)
    for run in runs:
        for keys in KEYS:
            params = SamplingParams(**parse_sampling(keys), eos_token_id=(1,))
            draw = Draw(params, "", [5, 6], 1, [1], allowed if keys is EVERY_KEY else None)
            works.append(Work(run, [NextToken(0, draw), PromptScores([0], [6], 2)]))
    works.append(Work(runs[0], [NextToken(0, Draw(SamplingParams(), "", [5], 1, (), forced=[9]))]))

    with Reads() as reads:
        step = launch(runner, works)
        assert "read" not in reads.log
        step.collect()
    assert len(launches) > 20
    assert reads.log.index("read") == len(reads.log) - 1
    assert [work.heads[0].token_id for work in works] == [1] * len(works)
    with Reads(), pytest.raises(RuntimeError, match="meta"):
        rank.pool.pages.flatten()[0].item()
