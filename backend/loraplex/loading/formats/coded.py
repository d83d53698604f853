"""Lays out a quantised checkpoint's matrices for the kernels, without changing any weight."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import DTYPES, NO_COLUMN, Code, Coding, Linear
from loraplex.layers.coded import Coded

_ALIGN = 4  # of the kernels' groups
_SCALE_BYTES = 4


def can_join(a: Coded, b: Coded) -> bool:
    """Whether one matrix can hold the rows of both."""
    kinds = [(x.code, x.offsets is None, x.scaled_offsets, x.rounding) for x in (a, b)]
    values = [None if x.values is None else x.values.tolist() for x in (a, b)]
    return kinds[0] == kinds[1] and values[0] == values[1] and torch.equal(a.groups, b.groups)


def pack_coded(slices: Sequence[Coded], kernels: Kernels) -> Linear:
    """Joins the slices along their outputs. The caller fills in the bias and the first target."""
    first, device = slices[0], kernels.device
    size, groups, order = _regroup(first.groups.cpu(), 0.5 if first.code == Code.NIBBLE else 1)
    codes = torch.cat([own.codes.to(device) for own in slices])
    if order is not None:  # the padding meets inputs of zero, so any finite code will do
        codes = codes.index_select(1, order.clamp_min(0).to(device))
    factors = [[own.scales for own in slices], [x.offsets for x in slices if x.offsets is not None]]
    joined = (torch.cat([x.float().cpu() for x in own])[:, groups] for own in factors if own)
    scales, *offsets = _narrowed(torch.stack([*joined])).to(device)
    coding = Coding(
        code=first.code,
        depth=codes.shape[1],
        group_size=size,
        scales=scales,
        offsets=offsets[0] if offsets else None,
        scaled_offsets=first.scaled_offsets,
        values=None if first.values is None else first.values.to(device, copy=True),
        rounding=first.rounding,
        order=None if order is None else order.to(device, torch.int32),
    )
    weight, coding = kernels.pack_coded(codes, coding)
    linear = Linear(weight, None, len(first.groups), tuple(len(own.codes) for own in slices), 0)
    return replace(linear, coding=coding)


def _regroup(
    groups: torch.Tensor, code_bytes: float
) -> tuple[int, torch.Tensor, torch.Tensor | None]:
    """Returns the size of the kernels' groups, the stored group that each one is part of, and the
    order of the columns. That is None if they stay as they are."""
    used, counts = groups.unique(return_counts=True)
    size, depth = int(counts.max()), len(groups)
    for smaller in range(size - size % _ALIGN, 0, -_ALIGN) if depth % _ALIGN == 0 else ():
        # A rank's columns may begin in the middle of a group, which a smaller size divides.
        if size % smaller == 0 and (smaller == size or smaller >= 8 * _ALIGN):
            starts = groups[::smaller]
            if torch.equal(starts.repeat_interleave(smaller)[:depth], groups):
                return smaller, starts, None

    def num_bytes(size: int) -> float:
        return int((-(-counts // size)).sum()) * (size * code_bytes + _SCALE_BYTES)

    size = min(range(_ALIGN, size + _ALIGN, _ALIGN), key=num_bytes)
    pieces = -(-counts // size)
    padding = (pieces * size - counts).cumsum(0) - (pieces * size - counts)  # before each group
    order = torch.full((int(pieces.sum()) * size,), NO_COLUMN)
    order[torch.arange(depth) + padding.repeat_interleave(counts)] = groups.argsort(stable=True)
    return size, used.repeat_interleave(pieces), order


def _narrowed(factors: torch.Tensor) -> torch.Tensor:
    """In 16 bits if that loses nothing."""
    narrow = (factors.to(dtype) for dtype in DTYPES[1:])
    return next((own for own in narrow if torch.equal(own.float(), factors)), factors)
