"""A list of the memory that a LoRA job will read, for other work to prefetch piece by piece."""

from loraplex.kernels.cpu.compiler import inlined, routine
from loraplex.kernels.cpu.simd import Pointer

# A list is int64: the bytes left in all, its first and last runs, and then the runs themselves,
# each as an address and a length.
LEFT, _FIRST, _LAST, _RUNS = range(4)
_MAX_RUNS = 16
SIZE = _RUNS + 2 * _MAX_RUNS
# Tiles this close count as one run: the bytes between them are padding.
_GAP = 1024


@inlined
def empty(wanted: Pointer) -> None:
    wanted[LEFT] = wanted[_RUNS] = wanted[_RUNS + 1] = 0
    wanted[_FIRST] = wanted[_LAST] = _RUNS


@inlined
def append(wanted: Pointer, address: int, length: int) -> None:
    """What does not fit is left to be read when it is needed."""
    run = wanted + wanted[_LAST]
    if not 0 <= address - run[0] - run[1] <= _GAP:
        if wanted[_LAST] + 2 == SIZE:
            return
        wanted[_LAST] += 2
        run = run + 2
        run[0], run[1] = address, 0
    wanted[LEFT] += address + length - run[0] - run[1]
    run[1] = address + length - run[0]


@routine
def take(wanted: Pointer, most: int, turns: int) -> tuple[int, int]:
    """Up to `most` bytes, as an address and the bytes for each of so many turns of a loop."""
    if not wanted[wanted[_FIRST] + 1] and wanted[_FIRST] < wanted[_LAST]:
        wanted[_FIRST] += 2
    run = wanted + wanted[_FIRST]
    address, length = run[0], min(most, run[1])
    run[0] += length
    run[1] -= length
    wanted[LEFT] -= length
    return address, -(-length // max(1, turns))
