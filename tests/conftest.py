"""Fixtures import what they need as they run.

xdist's first process needs none of it, and `make gpu-check` runs without the server's packages.
"""

import functools
import gc
import os
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch

# Triton-lang reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.tiers"]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection imports lives to the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _prepare_kernels():
    from loraplex.runtime.threads import settle_torch_math

    settle_torch_math()  # for the judge, and for kernels tested with no engine
    if not torch.cuda.is_available():
        from tests.support.interpreter import speed_up

        speed_up()


@pytest.fixture(autouse=True)
def _seed():
    """Otherwise a test's random tensors depend on which tests its process ran before."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.tiny import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def recorded_baichuan(tmp_path_factory):
    from tests.support.baichuan import save_recorded

    return save_recorded(tmp_path_factory.mktemp("baichuan"))


@pytest.fixture(scope="session")
def vision_zoo(tmp_path_factory):
    from tests.support.vision import save_vision_model

    return functools.cache(lambda name: save_vision_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def server(zoo):
    """Shared by all files, so a test leaves it idle and counts from where its counters stand."""
    from tests.support.server import Server

    with Server.serve(zoo["llama"], "--memory", "1MiB", "--max-batch-tokens", "32") as server:
        yield server


@pytest.fixture
def forked_ranks(monkeypatch):
    """On the CPU, an engine's other ranks start in a fraction of a second."""
    if not torch.cuda.is_available():
        from tests.support.forked_ranks import ForkedRank

        stand_in = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedRank})
        monkeypatch.setattr("loraplex.distributed.workers.subprocess", stand_in)


@pytest.fixture
def settle(monkeypatch):
    """Calling it ages every adapter's files. Later writes stay fresh until it is called again."""
    from loraplex.adapters.peft import files

    def settle():
        time.sleep(0.02)  # a file's times come from a coarser clock
        now = time.time() + 1000
        time.sleep(0.02)
        monkeypatch.setattr(files, "SETTLE_SECONDS", 1000)
        monkeypatch.setattr(files, "time", SimpleNamespace(time=lambda: now))

    return settle
