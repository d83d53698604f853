"""Grouped LoRA against the plain formula in fp64."""

import random

import pytest
import torch

from loraplex.kernels.layout import DTYPES, PageShape
from loraplex.kernels.probe import TOLERANCE, apply_adapters, relative_error
from loraplex.kernels.reference import ReferenceKernels
from loraplex.kernels.tiling import LoraWeights, tile_adapter

RANKS = (1, 5, 8, 17, 16, 40)
# in_features, the slices' widths, and layers in a page, which set the tiles' width
SHAPES = [(37, (23,), 1), (200, (136, 40, 40), 16), (530, (270, 270), 200)]


def owners_for(mix, rows):
    draw = random.Random(0)
    if mix == "distinct":
        return list(range(12))
    if mix == "identical":
        return [3] * rows
    choices = [None, *range(len(RANKS))]
    weights = [1 / (i + 1) if mix == "zipf" else 1 for i in range(len(choices))]
    return draw.choices(choices[::-1], weights, k=rows)


def random_adapter(index, depth, widths, rounding):
    rank, dtype = RANKS[index % len(RANKS)], DTYPES[index % len(DTYPES)]
    targets = [t for t in range(len(widths)) if t != index % 4] or [0]
    return {
        target: LoraWeights(
            (torch.randn(rank, depth) * depth**-0.5).to(rounding).to(dtype),
            torch.randn(widths[target], rank).to(rounding).to(dtype),
            (0.5 + target) * rank**-0.5,
            torch.randn(widths[target]).to(rounding).to(dtype) if index % 2 else None,
        )
        for target in targets
    }


def check(kernels, depth, widths, layers, owners):
    count = 1 + max(owner or 0 for owner in owners)
    adapters = [random_adapter(i, depth, widths, kernels.dtype) for i in range(count)]
    x, y = (torch.randn(len(owners), n).to(kernels.dtype) for n in (depth, sum(widths)))
    expected, (gain, shift) = y.double(), torch.randn(2, widths[-1])
    affines = {len(widths) - 1: torch.stack([gain, shift])}
    untouched = torch.ones_like(y, dtype=torch.bool)
    for row, owner in enumerate(owners):
        for target, lora in (adapters[owner] if owner is not None else {}).items():
            columns = slice(sum(widths[:target]), sum(widths[: target + 1]))
            expected[row, columns] += (
                lora.scale * lora.b.double() @ lora.a.double() @ x[row].double()
            )
            expected[row, columns] += 0 if lora.bias is None else lora.scale * lora.bias.double()
            untouched[row, columns] = False
        if owner == 0:
            expected[row, -widths[-1] :] = gain * expected[row, -widths[-1] :] + shift
            untouched[row, -widths[-1] :] = False
    page = PageShape(layers, 1, 8, kernels.dtype)
    actual = apply_adapters(kernels, y, x, widths, adapters, owners, page, affines).cpu()
    assert relative_error(actual, expected) <= TOLERANCE[kernels.dtype]
    assert torch.equal(actual[untouched], y[untouched])
    return actual


@pytest.mark.parametrize("mix", ["distinct", "uniform", "zipf", "identical"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_row_gets_its_own_adapters_delta(kernels, shape, mix):
    check(kernels, *shape, owners_for(mix, 41))


def test_a_long_prefill_beside_decodes(kernels):
    check(kernels, *SHAPES[1], [0, None, *[3] * 150, 1])


def test_repeated_runs_agree_to_the_bit(kernels):
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(check(kernels, *SHAPES[2], owners_for("zipf", 20)))
    assert torch.equal(*results)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_reference_follows_the_formula(shape):
    check(ReferenceKernels(), *shape, owners_for("uniform", 41))


@pytest.mark.parametrize("rank", [1, 5, 16, 17, 128])
def test_an_adapter_takes_about_its_own_size(rank):
    page = PageShape(30, 3, 64, torch.float32)
    lora = LoraWeights(torch.ones(rank, 576).bfloat16(), torch.ones(1536, rank).bfloat16(), 1.0)
    tiled = tile_adapter(dict.fromkeys(range(90), lora), 90, page)
    size = 90 * (lora.a.nbytes + lora.b.nbytes)
    assert size <= len(tiled.pages) * tiled.page_bytes <= 1.07 * size + page.num_bytes
