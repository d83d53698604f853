"""Start-up launches every variant of every Triton-lang kernel, so that serving compiles nothing."""

import inspect
import random

import pytest
import torch
import triton.language as tl
from triton.runtime import KernelInterface

from loraplex.kernels.batching import Run
from loraplex.kernels.tiling import tile_adapter
from loraplex.layers.adaptation import Adaptation, Feature, TableEdit
from loraplex.runner.model_runner import ModelRunner
from tests.support.engines import load_on_meta


def variant_of(kernel, args, options):
    """What Triton-lang looks at to decide whether a launch needs another compilation."""
    general, unaligned = (
        getattr(kernel, key, None) or getattr(kernel, "kwargs", {}).get(key) or ()
        for key in ("do_not_specialize", "do_not_specialize_on_alignment")
    )
    facts = [kernel.fn.__name__, *sorted(options.items())]
    for parameter, value in zip(
        inspect.signature(kernel.fn).parameters.values(), args, strict=True
    ):
        if parameter.annotation is tl.constexpr or value is None:
            facts.append(value)
        elif isinstance(value, torch.Tensor):
            is_aligned = value.storage_offset() * value.itemsize % 16 == 0
            facts.append((value.dtype, is_aligned or parameter.name in unaligned))
        elif isinstance(value, int) and parameter.name not in general:
            facts.append((value == 1, value % 16 == 0))
    return tuple(facts)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_no_step_needs_a_variant_that_start_up_left_out(zoo, monkeypatch, quantize):
    variants = set()

    def launcher(kernel, grid):
        return lambda *args, **options: variants.add(variant_of(kernel, args, options))

    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    rank, _ = load_on_meta(zoo["gemma3"].model, quantize)
    runner, spec, kernels, pool = ModelRunner(rank), rank.spec, rank.kernels, rank.pool
    kernels.joins_lora = True
    runner.launch_every_variant(lambda *_: None)
    compiled = set(variants)
    assert len(compiled) > 10

    draw, empty = random.Random(0), tile_adapter({}, len(spec.targets), pool.page)
    for _ in range(40):
        width = spec.vocab_size + draw.choice([0, 0, 1, 8, 16, 100])
        head = TableEdit(torch.empty(width, spec.hidden_size, dtype=kernels.dtype))
        features = draw.choice([Feature.PROJECTIONS, Feature(draw.randrange(2 ** len(Feature)))])
        own = Adaptation(empty, features, width, head=head if width > spec.vocab_size else None)
        adapters = [own.place(pool, []) for _ in range(draw.choice([1, 3]))]
        lengths = draw.choice([[1], [1, 1, 1, 2, 17]])
        runs = [
            Run([0] * n, 0, [0] * 16, draw.choice(adapters))
            for n in draw.choices(lengths, k=draw.choice([1, 2, 16, 33, 129, 600]))
        ]
        runner.run(runs, [list(range(min(len(runs), 256)))], lambda *_: None)
    assert variants == compiled
