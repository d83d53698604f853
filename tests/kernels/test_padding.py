"""The padded, static form of a decode step, which CUDA graphs replay."""

import pytest
import torch

from loraplex.kernels.batching import Run, build_batch, static_size
from loraplex.kernels.layout import Attention, Linear, PageShape
from loraplex.kernels.probe import TOLERANCE, poisoned_pool, relative_error
from loraplex.kernels.tiling import LoraWeights, tile_adapter
from tests.support.engines import make_kernels


@pytest.mark.parametrize("count", [5, 7])
def test_padding_changes_no_row_and_no_page(count):
    kernels, page = make_kernels("triton-float32"), PageShape(8, 1, 16, torch.float32)
    device = kernels.device
    x, rope = torch.randn(8, 20, device=device), torch.randn(8, 16, device=device)
    tiled = tile_adapter({0: LoraWeights(torch.randn(3, 20), torch.randn(64, 3), 1.0)}, 1, page)
    results = []
    for static in (None, torch.zeros(static_size(count, 8), dtype=torch.int64, device=device)):
        pool = poisoned_pool(page, 9, device)
        adapters = [tiled.place(pool, [0]) for _ in range(5)] + [None, None]
        runs = [Run([0], 0, [1 + i], adapters[i]) for i in range(count)]
        batch = build_batch(runs, kernels, 2, static)
        rows = len(batch.token_ids)
        assert rows == count + (static is not None)
        qkv = torch.ones(rows, 64, device=device)
        kernels.add_lora(qkv, x[:rows], Linear(x, None, 20, (64,), 0), batch.lora, pool)
        queries = kernels.rotate_and_store(qkv, rope, None, 0.0, pool.kv[3], batch.attention)
        out = kernels.attention(queries, pool.kv[3], batch.attention, Attention(0.25))
        results.append((out[:count].cpu(), pool.pages))
    assert relative_error(results[1][0], results[0][0]) <= TOLERANCE[torch.float32]
    assert torch.equal(results[0][1], results[1][1])
