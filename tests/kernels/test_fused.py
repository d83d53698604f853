"""The CPU's product with its deltas, which takes a different way for each size of step."""

import pytest
import torch

from loraplex.kernels.batching import Run, build_batch
from loraplex.kernels.cpu.backend import CpuKernels
from loraplex.kernels.layout import Linear, PageShape
from loraplex.kernels.probe import TOLERANCE, poisoned_pool, relative_error
from loraplex.kernels.tiling import LoraWeights, tile_adapter


@pytest.mark.parametrize(("threads", "depth"), [(1, 130), (2, 130), (2, 2048), (7, 130), (64, 130)])
@pytest.mark.parametrize("with_base_rows", [False, True])
def test_cpu_project_is_right_and_ignores_neighbouring_rows(threads, depth, with_base_rows):
    kernels, page = CpuKernels(threads), PageShape(2, 2, 16, torch.float32)
    widths = (200, 40, 41) if depth < 1000 else (600, 40, 41)
    weight, bias = torch.randn(sum(widths), depth).bfloat16(), torch.randn(sum(widths))
    linear = Linear(kernels.pack(weight), bias, depth, widths, 0)
    pool, adapters, taken = poisoned_pool(page, 400 * depth // 130, kernels.device), [], 0
    for index in range(20):
        rank, matrix, deltas = (3, 16, 40)[index % 3], weight.double(), {}
        for target, rows in list(enumerate(matrix.split(widths)))[index % 2 :]:
            a, b = torch.randn(rank, depth), torch.randn(len(rows), rank)
            deltas[target] = LoraWeights(a, b, 0.25)
            rows += 0.25 * b.double() @ a.double()
        tiled = tile_adapter(deltas, 3, page)
        pages = range(taken, taken := taken + len(tiled.pages))
        adapters.append((tiled.place(pool, pages[::-1]), matrix))
    adapters += [(None, weight.double())] * with_base_rows
    x, owners = torch.randn(300, depth), [adapters[-i % len(adapters)] for i in range(300)]

    def project(count):
        runs = [Run([0], 0, [0], placed) for placed, _ in owners[:count]]
        return kernels.project(x[:count], linear, build_batch(runs, kernels, 1).lora, pool)

    whole = project(300)
    expected = [matrix @ row.double() + bias for row, (_, matrix) in zip(x, owners, strict=True)]
    assert relative_error(whole, torch.stack(expected)) <= TOLERANCE[torch.float32]
    for count in (1, 2, 3, 9, 32, 96, 128, 129):
        assert torch.equal(project(count), whole[:count])
