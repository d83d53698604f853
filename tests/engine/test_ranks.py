"""Tensor parallelism. With one GPU the ranks share it, and with several they use NCCL."""

import gc
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from loraplex import InvalidArgumentError, LoraplexError, UnavailableError
from loraplex.distributed.collectives import Collectives
from loraplex.distributed.link import Forget
from loraplex.distributed.workers import Workers
from loraplex.engine import assembly
from loraplex.runner import heads
from tests.support.engines import DEVICE, check_staggered, greedy, make_engine, step_until
from tests.support.forked_ranks import running_ranks
from tests.support.tiny import SIZES, random_prompt
from tests.support.variants import CASES, MIXES, check_together

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("forked_ranks"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]


@pytest.fixture(autouse=True)
def _no_worker_outlives_its_engine():
    yield
    assert not running_ranks()


@pytest.mark.parametrize("family", CASES)
def test_every_variant_on_two_ranks(variants, family):
    tiny = variants(family, CASES[family])
    with make_engine(tiny, tensor_parallel=2, memory="32MiB", max_batch_tokens=100) as engine:
        check_together(engine, tiny, [*CASES[family], "full", None], 8)
        if family == "llama":
            check_together(engine, tiny, MIXES, 8)


@pytest.mark.parametrize(("family", "size"), [("llama", 6), ("gpt2", 3)])
def test_more_ranks_than_kv_heads_and_an_odd_count(variants, family, size):
    names = ["dora", "ends", "biases" if family == "gpt2" else "dora-bias"]
    tiny = variants(family, names)
    with make_engine(tiny, tensor_parallel=size) as engine:
        check_together(engine, tiny, [*names, "full", None], 5)


def test_mixed_adapters_under_eviction_and_preemption(tiny):
    names = ["full", "wide", "full", None, "q-v", "team/mlp", "wide", "full"] * 2
    requests = [greedy(random_prompt(20 + 3 * i), name, 120) for i, name in enumerate(names)]
    # Room for one large adapter on each rank. Ranks that share a device share out its memory.
    memory = 280 * 2**10 * (1 if torch.cuda.device_count() > 1 else 2)
    with make_engine(tiny, tensor_parallel=2, memory=memory, host_cache="400KiB") as engine:
        check_staggered(engine, tiny.judge, requests)
        assert engine.info()["preemptions"] > 0
        again = [engine.generate([greedy([5, 6], name)]) for name in ("full", "wide", "full")]
        assert again[0] == again[2]
        assert engine.info()["adapter_loads"] > 4


def test_each_rank_holds_half_and_plain_lora_adds_no_collective(tiny, monkeypatch):
    def measure(engine):
        engine.generate([greedy([5], "full", 1)])
        info = engine.info()
        return info["ranks"], info["page_bytes"], info["adapter_pages"] * info["page_bytes"]

    with make_engine(tiny) as engine:
        (whole,), page, adapter = measure(engine)
    with make_engine(tiny, tensor_parallel=2) as engine:
        ranks, half_page, half_adapter = measure(engine)
        # The CPU pads a matrix to whole panels, which shows on a model this small.
        assert [0.5 <= r["weight_bytes"] / whole["weight_bytes"] < 0.56 for r in ranks] == [
            True
        ] * 2
        assert half_page == page / 2
        # One of A and B is split, and the other is whole.
        assert half_adapter < 0.85 * adapter

        sums, real = [], Collectives.sum
        monkeypatch.setattr(Collectives, "sum", lambda self, x: sums.append(1) or real(self, x))
        for name in (None, "full"):
            sums.clear()
            engine.generate([greedy([5, 6], name, 1)])
            assert len(sums) == 1 + 2 * SIZES["num_hidden_layers"]


def test_workers_forget_what_the_first_rank_drops(tiny, monkeypatch):
    live, tell, deliver = set(), Workers.tell, Workers.deliver

    def note(self, messages):
        for message in (m for m in messages if hasattr(m, "key")):
            (live.remove if isinstance(message, Forget) else live.add)(message.key)
        tell(self, messages)

    monkeypatch.setattr(Workers, "tell", note)
    monkeypatch.setattr(Workers, "deliver", lambda s, k, x: live.add(k) or deliver(s, k, x))
    with make_engine(tiny, tensor_parallel=2, host_cache="1KiB") as engine:
        engine.submit(greedy([5], "full:0.5+q-v:2", 20))
        step_until(engine, lambda _: len(live) == 5)  # two shards, two copies and a mix
        step_until(engine, lambda updates: updates)
        gc.collect()
        engine.step(0), engine.step(0)
        assert not live


def test_a_fault_in_sampling_leaves_the_ranks_in_step(tiny, monkeypatch):
    with make_engine(tiny, tensor_parallel=2) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(heads, "choose_tokens", lambda *_: 1 / 0)
            with pytest.raises(LoraplexError, match="ZeroDivisionError"):
                engine.generate([greedy([5, 6, 7], "full", prompt_logprobs=1)])
        check_staggered(engine, tiny.judge, [greedy([5, 6, 7], "full")])


@pytest.mark.parametrize("busy", [True, False], ids=["in a step", "idle"])
def test_a_dead_rank_stops_the_engine(tiny, monkeypatch, busy):
    with make_engine(tiny, tensor_parallel=2) as engine:
        (worker,), real = running_ranks(), Collectives.sum
        if busy:
            monkeypatch.setattr(Collectives, "sum", lambda s, x: worker.kill() or real(s, x))
            engine.submit(greedy([5], "full"))
        else:
            worker.kill()
        for _ in range(2):
            with pytest.raises(UnavailableError, match=r"rank 1 died \(Killed\)"):
                step_until(engine, lambda updates: updates)


@pytest.mark.parametrize("adapter", [None, "full"], ids=["in a step", "taking an adapter"])
def test_a_hung_rank_stops_the_engine(tiny, monkeypatch, adapter):
    with make_engine(tiny, tensor_parallel=2) as engine:
        monkeypatch.setattr("loraplex.distributed.workers.HANG_SECONDS", 1)
        running_ranks()[0].suspend()
        engine.submit(greedy([5], adapter))
        with pytest.raises(UnavailableError, match="a rank has not answered for 1 s"):
            step_until(engine, lambda _: False)


def test_a_count_that_cannot_divide_the_heads_is_refused(tiny):
    for size in (3, 4):
        with pytest.raises(InvalidArgumentError, match=r"6 attention heads and 2 KV.*be 1, 2, 6$"):
            make_engine(tiny, tensor_parallel=size)


def test_a_fault_while_loading_ends_every_rank(tiny):
    with pytest.raises(InvalidArgumentError, match="Raise --memory"):
        make_engine(tiny, tensor_parallel=2, memory="1KiB")


def test_two_engines_do_not_collide_and_listen_only_on_loopback(zoo):
    a, b = zoo["llama"], zoo["qwen3"]
    with make_engine(a, tensor_parallel=2) as first, make_engine(b, tensor_parallel=2) as second:
        for engine, tiny in ((first, a), (second, b), (first, a)):
            check_staggered(engine, tiny.judge, [greedy([5, 6], "full")])
        addresses = {c.laddr.ip for p in running_ranks() for c in p.net_connections()}
        assert addresses == {"127.0.0.1"}


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_nccl_sums_are_captured_in_graphs_and_can_be_aborted(tiny, tmp_path, monkeypatch):
    """A group of one, which is all of NCCL that a single GPU can run."""
    gpu = torch.device("cuda", 0)
    plan = SimpleNamespace(device=gpu, devices=(gpu,), shard=SimpleNamespace(rank=0))
    group = Collectives(plan, str(tmp_path / "rendezvous"))
    group.join()
    monkeypatch.setattr(assembly, "Group", lambda: group)
    with make_engine(tiny) as engine:
        check_staggered(engine, tiny.judge, [greedy([5, 6], "full"), greedy([7])])
        assert engine.info()["cuda_graphs"]
        engine._loop._runner.graphs.clear()
        group.abort()


_PROGRAM = """
import sys, psutil, torch
from loraplex import Engine, Request, Settings
engine = Engine(Settings(sys.argv[1], memory="1MiB", tensor_parallel=sys.argv[2]), "cpu")
engine.generate([Request(input_ids=[5], sampling={"max_tokens": 2})])
used = torch.distributed.is_initialized() or "loraplex.distributed.collectives" in sys.modules
print(used, *(child.pid for child in psutil.Process().children()), flush=True)
sys.stdin.read()
"""


def start_program(tiny, size):
    command = [sys.executable, "-c", _PROGRAM, tiny.model, str(size)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_one_rank_starts_no_process_and_no_process_group(tiny):
    with start_program(tiny, 1) as program:
        assert program.communicate("")[0].split() == ["False"]


@pytest.mark.skipif(DEVICE != "cpu", reason="the same on every device")
def test_a_worker_ends_when_the_first_rank_is_killed(tiny):
    with start_program(tiny, 2) as program:
        used, pid = program.stdout.readline().split()
        worker = psutil.Process(int(pid))
        os.kill(program.pid, signal.SIGKILL)
    deadline = time.monotonic() + 20
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert used == "True"
