"""Engines and kernels for tests, on the GPU where there is one."""

import threading
import time
from contextlib import contextmanager
from unittest import mock

import torch

from loraplex import Engine, Request, Settings
from loraplex.kernels.layout import Pool
from loraplex.layers.sharding import Group, Shard
from loraplex.loading.checkpoint import Checkpoint
from loraplex.loading.weights import CheckpointLoader
from loraplex.models.choice import read_spec
from loraplex.runner.rank import Rank
from loraplex.runner.resources import choose_kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 1}

# The interpreter's bf16 dot gives garbage, so that dtype needs a GPU.
HALF_DTYPES = ["float16", "bfloat16"] if DEVICE == "cuda" else ["float16"]
BACKENDS = ["cpu-float32", "triton-float32", *(f"triton-{dtype}" for dtype in HALF_DTYPES)]


def make_kernels(backend):
    name, dtype = backend.split("-")
    device = torch.device(DEVICE if name == "triton" else "cpu")
    return choose_kernels(name, device, getattr(torch, dtype), threads=3)


def make_engine(tiny, **settings):
    """With one thread by default, since a second costs a tiny model more than it saves."""
    defaults = {"adapters": tiny.adapters, "memory": "8MiB", "dtype": "float32", "threads": 1}
    settings = defaults | settings
    device = DEVICE if settings.get("kernels", "triton") == "triton" else "cpu"
    if device == "cuda":  # with too few GPUs, ranks share one
        ranks = range(settings.get("tensor_parallel", 1))
        device += ":" + ",".join(str(rank % torch.cuda.device_count()) for rank in ranks)
    return Engine(Settings(tiny.model, **settings), device)


def greedy(prompt, adapter=None, max_tokens=8, stream=False, **sampling):
    sampling = GREEDY | {"max_tokens": max_tokens} | sampling
    return Request(input_ids=prompt, adapter=adapter, sampling=sampling, stream=stream)


@contextmanager
def ready_on_submit(engine):
    """Makes `submit` wait for the worker threads, so that requests meet however slow those are."""
    start = engine._loop._intake.start

    def start_and_wait(request, sampling, name, lease, report):
        ready = threading.Event()
        start(request, sampling, name, lease, lambda outcome: (report(outcome), ready.set()))
        assert ready.wait(60)

    with mock.patch.object(engine._loop._intake, "start", start_and_wait):
        yield


def load_on_meta(model, quantize=None):
    """A rank on the GPU back end whose tensors have shapes and no values, and its checkpoint."""
    from loraplex.kernels.triton.backend import TritonKernels

    kernels, spec = TritonKernels(torch.device("meta"), torch.float16), read_spec(model)
    checkpoint, shard, group = Checkpoint(model, spec), Shard(), Group()
    loader = CheckpointLoader(checkpoint, kernels, shard, group, quantize, None)
    pool = Pool(spec.page_shape(shard, kernels.dtype), 500, kernels.device)
    return Rank(
        spec, shard, group, kernels, loader.load_model().model, 0, pool, checkpoint
    ), checkpoint


def step_until(engine, condition):
    """Steps until `condition(updates so far)` holds, and returns those updates."""
    updates, deadline = [], time.monotonic() + 300  # interpreted kernels take minutes
    while not condition(updates):
        assert time.monotonic() < deadline
        updates += engine.step()
    return updates


def run_staggered(engine, requests, gap=2):
    """Submits one request every `gap` steps. Returns each one's final update."""
    finals = {}
    for request in requests:
        engine.submit(request)
        for _ in range(gap):
            finals |= {u.request: u for u in engine.step() if u.final}
    left = len(requests) - len(finals)
    updates = step_until(engine, lambda updates: sum(u.final for u in updates) == left)
    finals |= {u.request: u for u in updates if u.final}
    return [finals[request] for request in requests]


def check_staggered(engine, judge, requests, gap=2):
    for request, update in zip(requests, run_staggered(engine, requests, gap), strict=True):
        assert update.error is None
        assert len(update.outputs[0].token_ids) == request.sampling["max_tokens"]
        judge.check(request.adapter, request.input_ids, update.outputs[0])
    assert engine.info()["kv_pages"] == 0
