"""The CPU kernels beside other work."""

import threading

import numba
import numpy as np
import pytest
import torch

from loraplex.kernels.cpu import rowwise, team
from loraplex.kernels.cpu.backend import CpuKernels
from loraplex.kernels.cpu.governor import ThreadGovernor
from loraplex.kernels.cpu.simd import claim, start
from loraplex.kernels.layout import SILU, Norm
from loraplex.kernels.probe import AttentionProbe

STAGES, TASKS = 2000, 5


@team.parallel
def count_task(task, counts):
    claim(counts + task)


@numba.njit(nogil=True)
def run_stages(words, threads, missing, counts):
    """Returns whether each stage's tasks had all been run, once, when it ended."""
    crew, right = start(words), True
    team.assemble(crew, threads)
    crew[team.SIZE] = threads + missing
    for stage in range(STAGES):
        count_task(crew, TASKS, (start(counts),))
        right &= (counts == stage + 1).all()
    crew[team.SIZE] = threads
    team.dismiss(crew)
    return right


@pytest.mark.parametrize(("threads", "missing"), [(1, 0), (2, 0), (7, 0), (1, 1), (3, 4)])
def test_a_stage_ends_when_its_tasks_are_done_whichever_threads_came(threads, missing):
    results, arrays = [], (np.zeros(size, np.int64) for size in (team.WORDS, TASKS))
    words, counts = arrays
    # On a thread of its own, so that a stage that waits for a missing helper fails the test.
    leader = threading.Thread(
        target=lambda: results.append(run_stages(words, threads, missing, counts)), daemon=True
    )
    leader.start()
    leader.join(300)
    assert results == [True]


@pytest.mark.parametrize(
    ("threads", "num_rows", "width", "tasks"),
    [
        (64, 32, 14336, 32),  # Llama 3 8B's activation, in decode
        (16, 32, 4096, 16),  # and its norm
        (64, 2048, 4096, 128),
        (64, 4, 576, 1),
        (2, 32, 576, 2),
    ],
)
def test_rows_are_shared_among_threads_if_they_are_worth_it(threads, num_rows, width, tasks):
    assert -(-num_rows // rowwise.task_rows.py_func(threads, num_rows, width)) == tasks


@pytest.mark.parametrize("threads", [16, 64])
def test_many_threads_give_the_bits_of_one(threads):
    x, weight = torch.randn(37, 6000), torch.randn(6000)
    attention = AttentionProbe([(21, 1), *[(1, 1)] * 16], 16, 8, 128)

    def results(kernels):
        normed = kernels.add_norm(x.clone(), x, Norm(weight, None, 1e-5))
        return normed, kernels.activate(x, SILU), attention.run(kernels, torch.float32)

    for many, one in zip(results(CpuKernels(threads)), results(CpuKernels(1)), strict=True):
        assert torch.equal(many, one)


class Machine:
    """Runs steps of 10 ms under a governor, while other work takes some of the cores."""

    def __init__(self, cores):
        self.cores, self.now = cores, 0.0
        self.governor = ThreadGovernor(cores, lambda: self.now)

    def run(self, seconds, taken):
        used = []
        for _ in range(round(seconds * 100)):
            used.append(threads := self.governor.threads)
            self.now += 0.01
            self.governor.record(threads, 0.01, 0.01 * min(threads, self.cores - taken))
        return used


@pytest.mark.parametrize(("cores", "taken"), [(2, 0), (2, 0.45), (64, 1.5)])
def test_no_thread_is_given_up_for_light_work(cores, taken):
    assert set(Machine(cores).run(10, taken)) == {cores}


@pytest.mark.parametrize(("cores", "taken", "left"), [(2, 0.55, 1), (2, 1.5, 1), (16, 4, 12)])
def test_threads_are_given_up_while_their_cores_are_taken(cores, taken, left):
    machine = Machine(cores)
    assert machine.run(0.4, taken)[-1] == left
    assert machine.run(60, taken).count(left) > 0.9 * 6000
    machine.run(4.1, 0)
    assert set(machine.run(10, 0)) == {cores}


def test_threads_come_back_after_an_idle_spell():
    machine = Machine(2)
    assert machine.run(0.4, 1)[-1] == 1
    machine.now += 5
    assert machine.run(0.02, 0) == [1, 2]
