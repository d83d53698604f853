"""Quantised matrices in torch operations: the plain layout, and what the codes stand for."""

import torch

from loraplex.kernels.layout import FP8, NO_COLUMN, Code, Coding


def pack_codes(codes: torch.Tensor, code: Code) -> torch.Tensor:
    """From a byte for each weight. Two nibbles share a byte, with the first in its low half."""
    return codes[:, ::2] | codes[:, 1::2] << 4 if code == Code.NIBBLE else codes


def unpack_codes(packed: torch.Tensor, code: Code) -> torch.Tensor:
    return (
        torch.stack([packed & 15, packed >> 4], -1).flatten(-2) if code == Code.NIBBLE else packed
    )


def decode(codes: torch.Tensor, coding: Coding, in_features: int) -> torch.Tensor:
    """The fp32 matrix, from a byte for each weight and scales that are [out, groups]."""
    if coding.code != Code.NIBBLE:
        weights = codes.view(FP8 if coding.code == Code.FP8 else torch.int8).float()
    else:
        weights = codes.float() if coding.values is None else coding.values[codes.int()]
    groups = torch.arange(coding.depth, device=codes.device) // coding.group_size
    if coding.offsets is not None and coding.scaled_offsets:
        weights += coding.offsets[:, groups]
    weights *= coding.scales[:, groups]
    if coding.offsets is not None and not coding.scaled_offsets:
        weights += coding.offsets[:, groups]
    if coding.rounding:
        weights = weights.to(coding.rounding).float()
    if coding.order is None:
        return weights
    real = coding.order != NO_COLUMN
    matrix = weights.new_empty(len(weights), in_features)
    return matrix.index_copy_(1, coding.order[real].long(), weights[:, real])
