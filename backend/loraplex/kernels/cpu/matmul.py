"""x @ W.T in fp32, over weights that stay in their stored precision, with the rows' LoRA deltas.

With an adapter for each row, reading the adapters takes half as long as the base's sums. So the
base's inner loop prefetches them, and each segment's deltas are made as soon as its tiles are in.
"""

from typing import NamedTuple

import torch
from torch.nn import functional

from loraplex.kernels.cpu import integers, lora, prefetching
from loraplex.kernels.cpu.compiler import inlined, routine
from loraplex.kernels.cpu.decoding import PANEL, Codes, decoding_microkernel
from loraplex.kernels.cpu.microkernels import CACHE_LINE, PAIRS, WEIGHT_DTYPES, product_microkernel
from loraplex.kernels.cpu.operands import Address, Floats, Step
from loraplex.kernels.cpu.rowwise import add_to, clear
from loraplex.kernels.cpu.simd import LANES, Pointer, address, claim, load, scratch, store, table_at
from loraplex.kernels.cpu.team import SIZE, parallel

# On AVX-512, 8 x 3, 11 x 2 and 6 x 4 measured up to a tenth slower.
_MICRO_ROWS = 8 if LANES == 16 else 6
# The most rows of x that pass over a panel, so that both stay in the L2 cache.
BLOCK_ROWS = 16 * _MICRO_ROWS
# So few rows are bound by memory, which is a quarter quicker when read at several places at once.
_FEW_ROWS, _STREAMS, _LEAD = 2 if LANES == 16 else 1, 4, 1024
# A panel is done in pieces of at most so many inputs. A whole one of 8,192, with the next that is
# being prefetched, would not stay in the L2 cache while the rows pass over it.
_PIECE = 1024
# Rows of x whose length is a multiple of this all fall in the same sets of the L1 cache, and push
# each other out. So they are copied a cache line apart, if the product has enough outputs to pay.
_ALIASED, _SPACE, _WORTH_SPACING = 1024, CACHE_LINE // 4, 2**16
_MAX_THREADS = 256
_HIDDEN_BYTES = 32  # that a turn of the inner loop can prefetch at no cost
_COUNTER_STRIDE = CACHE_LINE // 8
_COUNTERS_SIZE = 2 * (_MAX_THREADS + 1) * _COUNTER_STRIDE
_WANTED_SIZE = 2 * prefetching.SIZE
# Quantised weights are decoded for this many inputs at a time, which stay in the L1 cache.
_CHUNK = 192
_DECODED_SIZE, _SUMS_SIZE = _CHUNK * PANEL, BLOCK_ROWS * PANEL
_FP32, _PAIRS = WEIGHT_DTYPES.index(torch.float32), WEIGHT_DTYPES.index(PAIRS)
_ITEMSIZES = tuple(dtype.itemsize for dtype in WEIGHT_DTYPES)

_microkernel = product_microkernel(_MICRO_ROWS, 2, WEIGHT_DTYPES, panels=1)
_wide_microkernel = product_microkernel(_FEW_ROWS, 2 * _STREAMS, WEIGHT_DTYPES, panels=_STREAMS)
_decoded_microkernel = product_microkernel(_MICRO_ROWS, 2, (torch.float32,), panels=1)
_decoding_microkernel = decoding_microkernel(2)


class Product(NamedTuple):
    """See Kernels.project."""

    out: Floats
    x: Floats
    depth: int
    width: int
    packed: Address
    dtype: int  # indexes WEIGHT_DTYPES
    scales: Floats
    staged: Floats  # room for another form of the inputs, if `staged_width` asks for any
    bias: Floats
    deltas: Floats  # room for BLOCK_ROWS rows of the result, or none to leave the adapters out
    first_target: int
    width_0: int
    width_1: int
    width_2: int


def pack(weight: torch.Tensor) -> torch.Tensor:
    """[out, in] as [panels, in, PANEL], which the inner loop reads from end to end."""
    panels = functional.pad(weight, (0, 0, 0, -len(weight) % PANEL)).unflatten(0, (-1, PANEL))
    if weight.dtype == torch.bfloat16:
        panels = panels.unflatten(1, (2, LANES)).transpose(1, 2).flatten(1, 2)
    return panels.transpose(1, 2)


def unpack_rows(packed: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    places = rows % PANEL
    if packed.dtype == torch.bfloat16:
        places = places % LANES * 2 + places // LANES
    return packed[rows // PANEL, :, places]


def staged_width(depth: int, dtype: torch.dtype) -> int:
    """Of a row of the inputs as they are multiplied, or 0 if they are read in place."""
    if dtype == PAIRS:
        return (depth + 1) // 2 + 1
    return 0 if depth % _ALIASED else depth + _SPACE


@inlined
def _is_spaced(step: Step, op: Product) -> bool:
    is_large = step.num_rows * op.width >= _WORTH_SPACING
    return is_large and address(op.staged) != 0 and op.dtype != _PAIRS


@parallel
def _space_rows(task: int, tasks: int, num_rows: int, op: Product) -> None:
    for row in range(num_rows * task // tasks, num_rows * (task + 1) // tasks):
        source, target = op.x + row * op.depth, op.staged + row * (op.depth + _SPACE)
        for i in range(0, op.depth, LANES):
            store(target + i, load(source + i, LANES), LANES)


@inlined
def _deltas_into(y: Pointer, op: Product) -> lora.Deltas:
    widths = op.width_0, op.width_1, op.width_2
    return lora.Deltas(y, op.x, op.depth, op.first_target, widths[0], widths[1], widths[2])


@routine
def _run_job(
    job: int,
    jobs: Pointer,
    parts: int,
    step: Step,
    deltas: lora.Deltas,
    wanted: Pointer,
    turns: int,
) -> int:
    """Returns this thread's next job, whose tiles it has listed.

    A job is too quick to hide any reading. So it prefetches them only if the base's inner loop,
    which has that many turns before the next job, could not.
    """
    following, nothing = claim(jobs), table_at(address(scratch(_WANTED_SIZE)))
    prefetching.empty(nothing)
    lora.list_tiles(wanted, following, parts, step, deltas)
    is_hidden = wanted[prefetching.LEFT] <= turns * _HIDDEN_BYTES
    lora.run_job(job, parts, step, deltas, True, nothing if is_hidden else wanted)
    return following


@routine
def _claim_item(counters: Pointer, share: int, shares: int, total: int) -> int:
    """From its own share, and then from the others', which may be on slower cores.

    Returns `total` when none is left.
    """
    found = total
    for other in range(share, share + shares):
        owner = other % shares
        item = total * owner // shares + claim(counters + owner * _COUNTER_STRIDE)
        if item < total * (owner + 1) // shares:
            found = item
            break
    return found


@inlined
def _pace_job(
    job: int, num_jobs: int, total: int, wait: int, wanted: Pointer, turns: int
) -> tuple[int, tuple[int, int]]:
    """Spreads the jobs over `total` microkernel calls.

    Returns the calls to make before this job, and the part of its tiles for one call to prefetch.
    """
    also = (0, 0)
    if job < num_jobs:
        wait = wait or max(1, total * (job + 1) // num_jobs - total * job // num_jobs)
        most = min(wanted[prefetching.LEFT] // wait, turns * CACHE_LINE)
        also = prefetching.take(wanted, most, turns)
    return wait, also


@inlined
def _rows_of_call(left: int) -> int:
    """One or two rows take as long as four, since each sum waits for its last product. So the call
    before them leaves two of its own."""
    return _MICRO_ROWS - 2 if 0 < left - _MICRO_ROWS <= 2 else min(left, _MICRO_ROWS)


@parallel
def _multiply_share(
    share: int, shares: int, counters: Pointer, step: Step, op: Product, beside: bool, onto: bool
) -> None:
    """`beside` also makes the deltas, in their own room. `onto` adds to what `out` holds."""
    inputs, depth, x_stride, width, num_rows = op.x, op.depth, op.depth, op.width, step.num_rows
    if op.dtype == _PAIRS:
        depth = (depth + 1) // 2
        inputs, x_stride = op.staged, depth + 1
    elif _is_spaced(step, op):
        inputs, x_stride = op.staged, depth + _SPACE
    own, few = -(-width // (PANEL * shares)), num_rows <= _FEW_ROWS
    columns = PANEL * -(-own // -(-own // _STREAMS)) if few else PANEL
    panels, blocks = -(-width // columns), -(-num_rows // BLOCK_ROWS)
    block_rows = -(-num_rows // (blocks * _MICRO_ROWS)) * _MICRO_ROWS
    calls, turn_bytes = block_rows // _MICRO_ROWS, PANEL * _ITEMSIZES[op.dtype]
    pieces = 1 if few else -(-depth // _PIECE)
    piece, all_calls = -(-depth // (pieces * LANES)) * LANES, panels * pieces * calls
    # A piece's microkernel calls each prefetch part of the next piece, which hides the reading.
    stride, sums = -(-turn_bytes // calls), scratch(_SUMS_SIZE)

    deltas = _deltas_into(op.deltas, op)
    num_jobs, parts = lora.count_jobs(shares, step, deltas)
    jobs, wanted = counters + shares * _COUNTER_STRIDE, table_at(address(scratch(_WANTED_SIZE)))
    job, wait = claim(jobs) if beside else num_jobs, 0
    lora.list_tiles(wanted, job, parts, step, deltas)

    for _ in range(panels * blocks):
        item = _claim_item(counters, share, shares, panels * blocks)
        if item == panels * blocks:
            break
        block, panel = divmod(item, panels)
        column, first = panel * columns, block * block_rows
        count, last = min(columns, width - column), min(num_rows, first + block_rows)
        for k in range(0, depth, piece):
            turns = min(piece, depth - k)
            weights = op.packed + (column // PANEL * depth + k) * turn_bytes
            w = (weights, PANEL, op.dtype, op.scales, column)
            ahead = weights + (_LEAD if few else turns * turn_bytes)
            row = first
            while row < last:
                rows = _rows_of_call(last - row)
                wait, also = _pace_job(job, num_jobs, all_calls, wait, wanted, turns)
                y, x = op.out + (row * width + column), (inputs + (row * x_stride + k), x_stride)
                fetch = (ahead, stride, also[0], also[1])
                if few:
                    _wide_microkernel((y, width), x, w, fetch, rows, turns, count, onto)
                else:
                    out = (y, width, sums + (row - first) * PANEL, k > 0, k + turns < depth)
                    _microkernel(out, x, w, fetch, rows, turns, count, onto)
                ahead, row, wait = ahead + stride * turns, row + rows, wait - 1
                if job < num_jobs and not wait:
                    between = turns * all_calls // num_jobs
                    job = _run_job(job, jobs, parts, step, deltas, wanted, between)
    while job < num_jobs:
        job = _run_job(job, jobs, parts, step, deltas, wanted, 0)


@parallel
def _decode_share(
    share: int,
    shares: int,
    counters: Pointer,
    step: Step,
    op: Product,
    codes: Codes,
    beside: bool,
    onto: bool,
) -> None:
    """As `_multiply_share`. More than two rows share the work of decoding, through the cache."""
    depth, width, num_rows = codes.depth, op.width, step.num_rows
    panels, blocks, few = -(-width // PANEL), -(-num_rows // BLOCK_ROWS), num_rows <= 2
    block_rows = -(-num_rows // (blocks * _MICRO_ROWS)) * _MICRO_ROWS
    chunk = depth if few else _CHUNK
    calls = panels * -(-depth // chunk) * (block_rows // _MICRO_ROWS)
    decoded, sums = scratch(_DECODED_SIZE), scratch(_SUMS_SIZE)

    deltas = _deltas_into(op.deltas, op)
    num_jobs, parts = lora.count_jobs(shares, step, deltas)
    jobs, wanted = counters + shares * _COUNTER_STRIDE, table_at(address(scratch(_WANTED_SIZE)))
    job, wait = claim(jobs) if beside else num_jobs, 0
    lora.list_tiles(wanted, job, parts, step, deltas)

    for _ in range(panels * blocks):
        item = _claim_item(counters, share, shares, panels * blocks)
        if item == panels * blocks:
            break
        block, panel = divmod(item, panels)
        first, count = block * block_rows, min(block_rows, num_rows - block * block_rows)
        clear(sums, count * PANEL)
        for k in range(0, depth, chunk):
            end = min(depth, k + chunk)
            _decoding_microkernel(sums if few else decoded, codes, panel, k, end, few * count)
            for row in range(0, 0 if few else count, _MICRO_ROWS):
                wait, also = _pace_job(job, num_jobs, calls, wait, wanted, end - k)
                out, x = (sums + row * PANEL, PANEL), (codes.x + ((first + row) * depth + k), depth)
                w, fetch = (address(decoded), PANEL, _FP32), (0, 0, also[0], also[1])
                _decoded_microkernel(out, x, w, fetch, count - row, end - k, PANEL, True)
                wait -= 1
                if job < num_jobs and not wait:
                    turns = chunk * calls // num_jobs
                    job = _run_job(job, jobs, parts, step, deltas, wanted, turns)
        columns = min(PANEL, width - panel * PANEL)
        for row in range(count):
            target = op.out + ((first + row) * width + panel * PANEL)
            if not onto:
                clear(target, columns)
            add_to(target, sums + row * PANEL, columns)
    while job < num_jobs:
        job = _run_job(job, jobs, parts, step, deltas, wanted, 0)


@parallel
def _finish_rows(task: int, tasks: int, step: Step, op: Product, beside: bool) -> None:
    for row in range(step.num_rows * task // tasks, step.num_rows * (task + 1) // tasks):
        if beside:
            add_to(op.out + row * op.width, op.deltas + row * op.width, op.width)
        if address(op.bias):
            add_to(op.out + row * op.width, op.bias, op.width)


@routine
def multiply(team: Pointer, step: Step, op: Product, codes: Codes) -> None:
    """`codes` has no depth unless the weights are quantised.

    Either way the deltas are summed before they meet the base, so a row rounds the same.
    """
    adapted = address(op.deltas) != 0
    beside = adapted and step.num_rows <= BLOCK_ROWS
    onto = adapted and not beside
    if adapted and step.num_adapted < step.num_rows:
        clear(op.deltas if beside else op.out, step.num_rows * op.width)
    if onto:
        lora.add_deltas(team, step, _deltas_into(op.out, op), True)

    tasks = min(team[SIZE], -(-step.num_rows // _MICRO_ROWS))
    if op.dtype == _PAIRS:
        integers.round_rows(team, tasks, (tasks, step.num_rows, op.staged, op.x, op.depth))
    elif _is_spaced(step, op):
        _space_rows(team, tasks, (tasks, step.num_rows, op))
    shares, counters = min(team[SIZE], _MAX_THREADS), table_at(address(scratch(_COUNTERS_SIZE)))
    for share in range(shares + 1):
        counters[share * _COUNTER_STRIDE] = 0
    if codes.depth:
        _decode_share(team, shares, (shares, counters, step, op, codes, beside, onto))
    else:
        _multiply_share(team, shares, (shares, counters, step, op, beside, onto))
    if beside or address(op.bias):
        _finish_rows(team, tasks, (tasks, step, op, beside))
