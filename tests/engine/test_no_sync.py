"""A step on the GPU back end never waits for the device before it samples.

Tensors on torch's meta device have no values, so any attempt to read one raises.
"""

import pytest
import torch
from triton.runtime import KernelInterface

from loraplex.adapters.files import Stamp
from loraplex.adapters.reader import AdapterReader
from loraplex.adapters.text import TextReader
from loraplex.kernels.batching import Run
from loraplex.kernels.layout import Pool
from loraplex.kernels.triton.backend import TritonKernels
from loraplex.models.checkpoint import Checkpoint
from loraplex.models.decoder import Decoder
from loraplex.models.families import read_config
from loraplex.models.forward import Forward
from loraplex.models.sharding import Group, Shard
from loraplex.models.tokenizer import TextRules
from loraplex.models.weights import load_weights


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("int8", [False, True])
def test_no_value_is_read_before_the_logits(variants, monkeypatch, int8):
    launches = []
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda kernel, grid: lambda *_, **__: launches.append(grid)
    )
    names = ["ends-dora", "saved-norms", "tokens"]
    tiny, kernels = variants("gemma3", names), TritonKernels(torch.device("meta"), torch.float16)
    shard = Shard(read_config(tiny.model))
    checkpoint = Checkpoint(tiny.model, shard.model)
    weights = load_weights(checkpoint, shard, kernels, None, int8=int8)
    pool = Pool(shard.page(kernels.dtype), 500, kernels.device)
    forward = Forward(Decoder(shard, weights, kernels, Group()), pool)
    texts = TextReader(tiny.model, TextRules.read(tiny.model))
    reader = AdapterReader("", [shard], lambda: checkpoint, kernels, texts)
    runs = [Run([5], 3, [0], None)]
    for folder in (tiny.adapters / name for name in [*names, "full"]):
        adapter = forward.place(reader.read(folder, Stamp.of(folder)).adaptation, range(500))
        runs.append(Run([5, 6], 0, [0], adapter))

    logits = []
    forward.run(runs, [[0, 2, 4, 6, 8]], lambda _, made: logits.append(made))
    assert len(launches) > 20
    assert logits[0].shape == (5, shard.model.vocab_size)
    with pytest.raises(NotImplementedError, match="meta"):
        logits[0].tolist()
