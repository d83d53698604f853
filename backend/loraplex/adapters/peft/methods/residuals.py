"""PiSSA and OLoRA train on the base's matrix less their first delta, which is itself low rank."""

import torch

from loraplex.adapters.peft.methods.interface import Target
from loraplex.adapters.peft.options import MERGE
from loraplex.layers.coded import Coded
from loraplex.runtime.errors import InvalidArgumentError


def taken_from_base(
    init: str, target: Target, rank: int, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns A and B, where PEFT takes scale * B A out of the base's matrix as it loads."""
    matrix = target.base()
    if isinstance(matrix, Coded) or target.module.kind == "lm_head" or not scale:
        raise InvalidArgumentError(
            f"{init} is not implemented on {target.module.name}, which is quantised, is the LM "
            f"head or has an alpha of 0. {MERGE}"
        )
    weight = matrix.float()
    # Either delta projects the matrix on a few directions, so no whole factorisation is needed.
    basis = _leading(weight, rank) if init == "pissa" else torch.linalg.qr(weight[:, :rank]).Q
    return basis.T @ weight / (scale if init == "pissa" else 1), basis


def _leading(weight: torch.Tensor, rank: int) -> torch.Tensor:
    """Spans the first left singular vectors. The Gram matrix squares the rounding, hence fp64."""
    is_tall, wide = len(weight) > weight.shape[1], weight.double()
    vectors = torch.linalg.eigh(wide.T @ wide if is_tall else wide @ wide.T)[1][:, -rank:]
    return (torch.linalg.qr(wide @ vectors).Q if is_tall else vectors).float()
