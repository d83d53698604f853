"""Runs a back end and the reference on the same random inputs, for start-up checks and tests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from loraplex.kernels.batching import Run, build_batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import FP8, GELU, PAGE_TOKENS, Attention, Linear, Norm, PageShape, Pool
from loraplex.kernels.reference import ReferenceKernels
from loraplex.kernels.tiling import LoraWeights, PlacedAdapter, TiledAdapter, tile_adapter
from loraplex.runtime.errors import LoraplexError

# The largest error, over the largest value, that rounding explains: a few units in the last
# place for half precision, and sums of thousands of terms for fp32. TF32 would fail.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2, FP8: 0.15}
_ROUNDED_INPUTS = 1e-4  # of a product in whole numbers


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Infinite if anything is NaN."""
    error = (actual.cpu().double() - expected.double()).abs().max() / expected.abs().max()
    return float(error.nan_to_num(torch.inf, torch.inf))


def poisoned_pool(page: PageShape, num_pages: int, device: torch.device) -> Pool:
    """A pool that reads as NaN in every dtype until it is written."""
    pool = Pool(page, num_pages, device)
    pool.pages.fill_(0xFF)
    return pool


def apply_adapters(
    kernels: Kernels,
    y: torch.Tensor,
    x: torch.Tensor,
    widths: tuple[int, ...],
    adapters: Sequence[Mapping[int, LoraWeights]],
    owners: Sequence[int | None],
    page: PageShape,
    affines: Mapping[int, torch.Tensor] | None = None,
) -> torch.Tensor:
    """y plus the deltas, where row i uses adapters[owners[i]], placed in scattered pages.

    The first adapter's rows are then rescaled by `affines`.
    """
    tiled: list[TiledAdapter] = []
    for adapter in adapters:
        stored = {target: _stored(kernels, lora) for target, lora in adapter.items()}
        tiled.append(tile_adapter(stored, len(widths), page, None if tiled else affines))
    counts = [len(adapter.pages) for adapter in tiled]
    pool = poisoned_pool(page, sum(counts), kernels.device)
    shares = _shuffled(sum(counts)).split(counts)
    placed = [t.place(pool, share.tolist()) for t, share in zip(tiled, shares, strict=True)]
    runs = [Run([0], 0, [0], None if owner is None else placed[owner]) for owner in owners]
    lora = build_batch(runs, kernels, 1).lora
    assert lora is not None
    y, x = (tensor.to(kernels.device, kernels.dtype, copy=True) for tensor in (y, x))
    kernels.add_lora(y, x, Linear(x, None, x.shape[1], widths, 0), lora, pool)
    if affines:
        kernels.rescale(y, y, widths, 0, lora, pool)
    return y


@dataclass(frozen=True)
class AttentionProbe:
    """Sequences that arrive over several steps: steps[i][j] tokens of sequence j in step i."""

    steps: Sequence[Sequence[int]]
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None
    qk_norm: bool = False
    cap: float | None = None
    alibi: bool = False
    sinks: bool = False
    pictures: Sequence[range] = ()  # in every sequence

    def run(self, kernels: Kernels, inputs_dtype: torch.dtype) -> torch.Tensor:
        """Every step's attention output, end to end. All back ends see the same inputs."""
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> torch.Tensor:
            values = torch.randn(shape, generator=generator).to(inputs_dtype)
            return values.to(kernels.device, kernels.dtype)

        lengths = [sum(counts) for counts in zip(*self.steps, strict=True)]
        num_pages = [-(-length // PAGE_TOKENS) for length in lengths]
        page = PageShape(2, self.num_kv_heads, self.head_dim, kernels.kv_dtype)
        kv = poisoned_pool(page, sum(num_pages) + 1, kernels.device).kv[1]
        # The layer is of the second of two groups. The first has only a page that stays poisoned.
        shares = (share.tolist() for share in _shuffled(sum(num_pages)).split(num_pages))
        pages = [[x for own in share for x in (sum(num_pages), own)] for share in shares]
        qk_norm = 1 + draw(2, self.head_dim).float().sign() / 4 if self.qk_norm else None
        slopes = 0.5 ** torch.linspace(1, 8, self.num_heads).to(kernels.device)
        form = Attention(self.head_dim**-0.5, self.window, self.cap, slopes if self.alibi else None)
        sinks = draw(self.num_heads).float() if self.sinks else None
        form = form._replace(sinks=sinks, sees_pictures=bool(self.pictures))
        group_size, windows = self.num_heads // self.num_kv_heads, (None, self.window)
        starts, outputs = [0] * len(lengths), []
        for counts in self.steps:
            runs: list[Run[PlacedAdapter]] = [
                Run([0] * n, starts[i], pages[i], None, pictures=self.pictures)
                for i, n in enumerate(counts)
                if n
            ]
            starts = [start + n for start, n in zip(starts, counts, strict=True)]
            batch = build_batch(runs, kernels, group_size, None, windows).attention.of(1)
            qkv = draw(sum(counts), (self.num_heads + 2 * self.num_kv_heads) * self.head_dim)
            angles = draw(len(qkv), self.head_dim // 2).float()
            rope = torch.cat([angles.cos(), angles.sin()], dim=1)
            queries = kernels.rotate_and_store(qkv, rope, qk_norm, 1e-6, kv, batch)
            outputs.append(kernels.attention(queries, kv, batch, form))
        return torch.cat(outputs)


def check_kernels(
    kernels: Kernels,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    *,
    alibi: bool = False,
    pack: Callable[[torch.Tensor], tuple[Linear, torch.Tensor]] | None = None,
) -> None:
    """Raises unless every operation agrees with the reference, at the model's own head shape.

    `pack` puts a matrix into the model's weight format. It also returns the values that the result
    stands for.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(kernels.dtype).float()

    widths, depth = (136, 40, 40), 200
    adapters = [
        {
            t: LoraWeights(draw(rank, depth), draw(widths[t], rank), 0.01, draw(widths[t]))
            for t in targets
        }
        for rank, targets in ((5, (0, 2)), (24, (0, 1, 2)))
    ]
    owners = [0, 1, None, 1] * 10
    y, x, weight = draw(len(owners), sum(widths)), draw(len(owners), depth), draw(depth)
    affines, matrix = {1: draw(2, widths[1])}, draw(50, depth)
    packed, matrix = pack(matrix) if pack else (None, matrix)
    attention = AttentionProbe(
        [(70, 3), (1, 1)], num_heads, num_kv_heads, head_dim, 50, True, alibi=alibi
    )

    def run(backend: Kernels) -> dict[str, torch.Tensor]:
        def here(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(backend.device, backend.dtype, copy=True)

        page = PageShape(2, num_kv_heads, head_dim, backend.dtype)
        norm = Norm(weight.to(backend.device), None, 1e-6)
        linear = Linear(backend.pack(here(matrix)), None, depth, (len(matrix),), 0)
        return {
            "matmul": backend.matmul(here(x), packed if packed and backend is kernels else linear),
            "LoRA": apply_adapters(backend, y, x, widths, adapters, owners, page, affines),
            "attention": attention.run(backend, kernels.dtype),
            "norm": backend.add_norm(here(x), here(x.flip(0)), norm),
            "activation": backend.activate(here(x), GELU),
        }

    remedy = "Install the versions in constraints.txt, or serve slowly with --kernels reference"
    if kernels.device.type != "cpu":
        remedy = "Install the triton version that this torch asks for, or serve with --device cpu"
    expected = run(ReferenceKernels())
    for operation, actual in run(kernels).items():
        tolerance = TOLERANCE[kernels.kv_dtype if operation == "attention" else kernels.dtype]
        if operation == "matmul" and packed and packed.weight.dtype == torch.int16:
            tolerance = _ROUNDED_INPUTS
        error = relative_error(actual, expected[operation])
        if error > tolerance:
            raise LoraplexError(
                f"the {kernels.name} {operation} kernel disagrees with the reference on "
                f"{kernels.device} in {kernels.dtype} (error {error:.2g}, allowed {tolerance:g}), "
                f"so its answers would be wrong. {remedy}"
            )


def _stored(kernels: Kernels, lora: LoraWeights) -> LoraWeights:
    dtype = kernels.storage_dtype(lora.a.dtype)
    bias = None if lora.bias is None else lora.bias.to(dtype)
    return LoraWeights(lora.a.to(dtype), lora.b.to(dtype), lora.scale, bias)


def _shuffled(count: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(count))
