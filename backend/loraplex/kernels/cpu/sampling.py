"""Temperature, top_p and the draw in one call, while each row of logits is in the cache.

It chooses the token that `sampling/sampler.py` would, up to rounding.
"""

import numpy as np

from loraplex.kernels.cpu import simd, team
from loraplex.kernels.cpu.compiler import kernel, routine
from loraplex.kernels.cpu.simd import LANES, Array, Pointer, at_least, lane_sum, load, splat

# Columns of a row's settings.
TEMPERATURE, TOP_P, POINT, NUM_SETTINGS = range(4)
NO_TOKEN = -1
_BLOCK, _STRIDE, _TEAM_FLOATS = 256, 4 * LANES, 2 * team.WORDS
_ONE_BITS = 0x3F800000


@routine
def _weight_from(weights: Pointer, count: int, floor: float) -> float:
    """The sum of the weights that reach the floor."""
    least, whole = splat(floor), count - count % _STRIDE
    a = b = c = d = splat(0.0)
    for i in range(0, whole, _STRIDE):
        a = a + at_least(load(weights + i, LANES), least)
        b = b + at_least(load(weights + (i + LANES), LANES), least)
        c = c + at_least(load(weights + (i + 2 * LANES), LANES), least)
        d = d + at_least(load(weights + (i + 3 * LANES), LANES), least)
    for i in range(whole, count, LANES):
        a = a + at_least(load(weights + i, count - i), least)
    return lane_sum((a + b) + (c + d))


@routine
def _exponentiate(row: Pointer, count: int, temperature: float) -> None:
    """The largest becomes 1."""
    peaks, whole = splat(row[0]), count - count % LANES
    for i in range(0, whole, LANES):
        peaks = simd.maximum(load(row + i, LANES), peaks)
    peak = simd.lane_max(peaks)
    for i in range(whole, count):
        peak = max(peak, row[i])
    for i in range(0, count, LANES):
        shifted = (load(row + i, count - i) - splat(peak)) / splat(temperature)
        simd.store(row + i, simd.exp(shifted), count - i)


@routine
def _locate(weights: Pointer, count: int, floor: float, point: float) -> int:
    """With the weights that reach the floor laid from 0 to 1, the one that the point is in."""
    total = 0.0
    for first in range(0, count, _BLOCK):
        total += _weight_from(weights + first, min(_BLOCK, count - first), floor)
    left, block, inside = point * total, 0, 0.0
    for first in range(0, count, _BLOCK):
        own = _weight_from(weights + first, min(_BLOCK, count - first), floor)
        if own > 0:
            block, inside = first, left
            left -= own
            if left < 0:
                break
    token = NO_TOKEN
    for i in range(block, min(block + _BLOCK, count)):
        if weights[i] >= floor and weights[i] > 0:
            token = i
            inside -= weights[i]
            if inside < 0:
                break
    return token


@team.parallel
def _sample_row(task: int, tokens: Pointer, logits: Pointer, count: int, settings: Pointer) -> None:
    row, own = logits + task * count, settings + task * NUM_SETTINGS
    _exponentiate(row, count, own[TEMPERATURE])
    total, tokens[task] = _weight_from(row, count, 0.0), NO_TOKEN
    if total >= 1:  # and so is not NaN
        # Weights are ordered as their bits are. The cut is the highest floor that keeps enough.
        low, high = 0, _ONE_BITS if own[TOP_P] < 1 else 0
        while low < high:
            middle = (low + high + 1) // 2
            if _weight_from(row, count, simd.float_from_bits(middle)) >= own[TOP_P] * total:
                low = middle
            else:
                high = middle - 1
        tokens[task] = _locate(row, count, simd.float_from_bits(low), own[POINT])


@kernel
def _sample(tokens: Array, logits: Array, settings: Array, threads: int) -> None:
    own = simd.table_at(simd.address(simd.scratch(_TEAM_FLOATS)))
    team.assemble(own, threads)
    arguments = (simd.start(tokens), simd.start(logits), logits.shape[1], simd.start(settings))
    _sample_row(own, len(tokens), arguments)
    team.dismiss(own)


def sample(logits: np.ndarray, settings: np.ndarray, threads: int) -> np.ndarray:
    """Overwrites the fp32 logits. A row with NaN or infinity gets NO_TOKEN."""
    tokens = np.empty(len(logits), np.int64)
    _sample(tokens, logits, settings, min(threads, len(logits)))
    return tokens
