"""This machine's rates of arithmetic and of reading, and the speeds that they allow."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.workload import NEW_TOKENS, PROMPT_TOKENS, RANK
from loraplex.kernels.memory import reserve
from loraplex.models.spec import ModelSpec


class Rates(NamedTuple):
    flops: float
    bandwidth: float


def _seconds(run: Callable[[], object], repeats: int) -> float:
    """The mean after a warm-up, since the engines too are timed over a stretch."""
    run()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def measure() -> Rates:
    """Each is the quickest of several ways. MKL's sgemm runs at half speed on AMD's CPUs."""
    a, b, out = torch.rand(3, 2048, 2048)
    products = [lambda: torch.mm(a, b, out=out)]
    if torch.backends.mkldnn.is_available():
        packed = a.to_mkldnn(), b.to_mkldnn()
        products.append(lambda: torch.nn.functional.linear(*packed))
    flops = 2 * 2048**3 / min(_seconds(product, 20) for product in products)
    data = reserve(2**30).view(torch.float32).fill_(1).view(-1, 2**16)
    ways = (data.sum, lambda: data @ data[0], lambda: data[:, 0] @ data)
    return Rates(flops, data.nbytes / min(_seconds(way, 5) for way in ways))


def best(probes: list[Rates]) -> Rates:
    """The probe moves by a quarter between runs, so take each rate's best."""
    return Rates(max(own.flops for own in probes), max(own.bandwidth for own in probes))


def limits(
    spec: ModelSpec, rates: Rates, prompt_tokens: int = PROMPT_TOKENS, new_tokens: int = NEW_TOKENS
) -> dict[str, float]:
    """Output tokens each second, for fp32 arithmetic on 16-bit weights. A full batch is bound by
    its matmuls, and one request by the bytes that a step reads."""
    layers = spec.projection_size
    adapter = sum(RANK * (p.in_features + p.out_features) for p in spec.projections)
    head = spec.vocab_size * spec.hidden_size

    def by_arithmetic(each_token: int) -> float:
        products = (prompt_tokens + new_tokens - 1) * each_token + new_tokens * head
        return new_tokens * rates.flops / (2 * products)

    return {
        "base": by_arithmetic(layers),
        "one": by_arithmetic(layers + adapter),
        "distinct": by_arithmetic(layers + adapter),
        "single": rates.bandwidth / (2 * (layers + head + adapter)),
    }
