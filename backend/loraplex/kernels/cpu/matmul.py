"""x @ W.T in fp32, over weights that stay in their stored precision."""

import torch
from torch.nn import functional

from loraplex.kernels.cpu.compiler import kernel, parallel
from loraplex.kernels.cpu.simd import LANES, Array, start
from loraplex.kernels.cpu.tiles import product_tile

# As many sums as the registers hold. On AVX-512, 6 x 4 and 12 x 2 measured no better.
_TILE_ROWS, _TILE_VECTORS = (8, 3) if LANES == 16 else (6, 2)
PANEL = _TILE_VECTORS * LANES
# Rows of x that pass over a panel while both stay in the L2 cache.
_BLOCK_ROWS = 16 * _TILE_ROWS

_tile = product_tile(_TILE_ROWS, _TILE_VECTORS)


def pack(weight: torch.Tensor) -> torch.Tensor:
    """[out, in] as [panels, in, PANEL], which the inner loop reads from end to end."""
    padded = functional.pad(weight, (0, 0, 0, -len(weight) % PANEL))
    return padded.unflatten(0, (-1, PANEL)).transpose(1, 2)


@parallel
def _multiply_share(
    task: int, shares: int, out: Array, x: Array, packed: int, dtype: int, itemsize: int
) -> None:
    (num_rows, depth), width = x.shape, out.shape[1]
    block, share = divmod(task, shares)
    first, end = block * _BLOCK_ROWS, min(num_rows, (block + 1) * _BLOCK_ROWS)
    panels = -(-width // PANEL)
    # A panel's tiles prefetch the next panel between them, so that reading hides behind sums.
    tiles = -(-(end - first) // _TILE_ROWS)
    panel_bytes = depth * PANEL * itemsize
    step = -(-PANEL * itemsize // tiles)
    lead = panel_bytes if tiles > 1 else 4096
    for panel in range(panels * share // shares, panels * (share + 1) // shares):
        weights, column = packed + panel * panel_bytes, panel * PANEL
        ahead = weights + lead
        for row in range(first, end, _TILE_ROWS):
            _tile(
                (start(out) + (row * width + column), width),
                (start(x) + row * depth, depth),
                (weights, PANEL, dtype),
                (ahead, step),
                end - row,
                depth,
                width - column,
                False,
            )
            ahead += step * depth


@kernel
def matmul(threads: int, out: Array, x: Array, packed: int, dtype: int, itemsize: int) -> None:
    """out = x @ W.T, where `packed` is the address of pack(W) and `dtype` indexes DTYPES."""
    blocks = -(-len(x) // _BLOCK_ROWS)
    _multiply_share(threads, blocks * threads, (threads, out, x, packed, dtype, itemsize))
