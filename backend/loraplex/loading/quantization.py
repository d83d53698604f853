"""Weight-only int8: each row of a matrix is whole numbers from -127 to 127, times its own scale."""

import torch

# Rows that are widened to fp32 at a time.
_ROWS = 1024


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The int8 matrix, and its rows' fp32 scales."""
    scales = weight.abs().amax(1).float() / 127
    divisors = torch.where(scales > 0, scales, 1)[:, None]
    blocks = zip(weight.split(_ROWS), divisors.split(_ROWS), strict=True)
    return torch.cat([(rows / by).round_().to(torch.int8) for rows, by in blocks]), scales
