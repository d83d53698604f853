"""Times the GPU kernels at the sizes of Llama 3 8B, against the bytes that they must read."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

from loraplex.kernels.batching import Run, build_batch
from loraplex.kernels.layout import PAGE_TOKENS, Attention, Linear, PageShape, Pool
from loraplex.kernels.tiling import LoraWeights, tile_adapter
from loraplex.kernels.triton.backend import TritonKernels

DEVICE, DTYPE, RANK = torch.device("cuda"), torch.bfloat16, 16
PAGE = PageShape(32, 8, 128, DTYPE)
PRODUCTS = [(4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (14336, 14336)), (14336, (4096,))]
# Passes go through this many layers, so that they do not run from the L2 cache.
LAYERS = 8
KERNELS = TritonKernels(DEVICE, DTYPE)


def seconds(run: Callable[[], object]) -> float:
    """The median time of a graph replay, which leaves Python out as decode steps do."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    times = []
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def bandwidth() -> float:
    """Bytes read and written each second by a large copy.

    Through a kernel: a graph hands a plain copy to a slower engine, which would flatter us.
    """
    source = torch.randn(2**29, device=DEVICE)
    return 2 * source.nbytes / seconds(partial(torch.neg, source, out=torch.empty_like(source)))


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


class LoraCase:
    def __init__(self, num_adapters: int, rows_each: int) -> None:
        self.num_adapters, self.rows_each = num_adapters, rows_each
        self.linears, weights = [], {}
        for depth, widths in PRODUCTS * LAYERS:
            self.linears.append(Linear(torch.empty(0), None, depth, widths, len(weights)))
            for width in widths:
                a, b = randn(RANK, depth).cpu(), randn(width, RANK).cpu()
                weights[len(weights)] = LoraWeights(a, b, 1e-3)
        tiled = tile_adapter(weights, len(weights), PAGE)
        size = len(tiled.pages)
        self.pool = Pool(PAGE, num_adapters * size, DEVICE)
        self.placed = [
            tiled.place(self.pool, range(i * size, (i + 1) * size)) for i in range(num_adapters)
        ]
        rows = num_adapters * rows_each
        self.data = [(randn(rows, depth), randn(rows, sum(widths))) for depth, widths in PRODUCTS]
        matrices = sum(w.a.nbytes + w.b.nbytes for w in weights.values()) / LAYERS
        self.bytes = num_adapters * matrices + sum(x.nbytes + 2 * y.nbytes for x, y in self.data)

    def ours(self) -> float:
        runs = [Run([0] * self.rows_each, 0, [0] * self.rows_each, p) for p in self.placed]
        lora = build_batch(runs, KERNELS, 4).lora

        def run() -> None:
            for linear, (x, y) in zip(self.linears, self.data * LAYERS, strict=True):
                KERNELS.add_lora(y, x, linear, lora, self.pool)

        return seconds(run) / LAYERS

    def gather_and_bmm(self) -> float:
        """One gathered matrix for each adapter, not for each row, which is its best case."""
        count = self.num_adapters
        order = torch.randperm(count, device=DEVICE)
        stacks = [
            [(randn(count, depth, RANK), randn(count, RANK, width)) for width in widths]
            for depth, widths in PRODUCTS * LAYERS
        ]

        def run() -> None:
            for pairs, (x, y) in zip(stacks, self.data * LAYERS, strict=True):
                outs = y.view(count, self.rows_each, -1).split([b.shape[2] for _, b in pairs], 2)
                for (a, b), out in zip(pairs, outs, strict=True):
                    out += x.view(count, self.rows_each, -1) @ a[order] @ b[order]

        return seconds(run) / LAYERS


def time_attention(num_sequences: int, length: int, new_tokens: int) -> tuple[float, float]:
    """Seconds for one layer, and the bytes of KV that it reads."""
    size = length // PAGE_TOKENS
    pool = Pool(PAGE, num_sequences * size, DEVICE)
    pool.pages.view(DTYPE).normal_()
    shares = torch.randperm(len(pool.pages)).view(num_sequences, size).tolist()
    runs = [Run([0] * new_tokens, length - new_tokens, pages, None) for pages in shares]
    batch, queries = build_batch(runs, KERNELS, 4).attention, randn(len(runs) * new_tokens, 32, 128)
    time = seconds(
        lambda: [KERNELS.attention(queries, kv, batch, Attention(0.09)) for kv in pool.kv]
    )
    return time / PAGE.num_layers, pool.pages.nbytes / PAGE.num_layers


def main() -> None:
    rate = bandwidth()
    print(
        f"{torch.cuda.get_device_name()}, copying at {rate / 1e12:.2f} TB/s. Times are per layer."
    )
    for num_adapters, rows_each in ((1, 1), (1, 64), (64, 1), (256, 1), (4, 1024)):
        case = LoraCase(num_adapters, rows_each)
        ours = case.ours()
        print(
            f"LoRA, {num_adapters:3} adapters x {rows_each:4} rows: {ours * 1e6:6.1f} us, "
            f"{case.bytes / rate / ours:.2f} of the bandwidth; "
            f"gather + bmm {case.gather_and_bmm() * 1e6:6.1f} us"
        )
    for num_sequences, length in ((1, 8192), (64, 128), (64, 1024)):
        time, size = time_attention(num_sequences, length, 1)
        print(
            f"decode attention, {num_sequences:2} x {length:4} tokens: {time * 1e6:6.1f} us, "
            f"{size / rate / time:.2f} of the bandwidth"
        )
    time, _ = time_attention(1, 4096, 4096)
    flops = 4 * 32 * 128 * 4096**2 / 2
    print(f"prefill attention, 4096 tokens: {time * 1e6:.0f} us, {flops / time / 1e12:.0f} TFLOP/s")


if __name__ == "__main__":
    main()
