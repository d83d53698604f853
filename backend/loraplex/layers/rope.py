"""Rotary position embeddings."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Rope:
    """Layers that hold the same object share one computation of its angles."""

    inverse_frequencies: tuple[float, ...]
    magnitude: float = 1.0  # of the cosines and sines. YaRN raises it

    @classmethod
    def none(cls, head_dim: int) -> "Rope":
        """For a model without RoPE: a rotation by zero."""
        return cls((0.0,) * (head_dim // 2))


class RopeTables:
    def __init__(self, ropes: Iterable[Rope], device: torch.device) -> None:
        self._frequencies = {
            rope: torch.tensor(rope.inverse_frequencies, device=device) for rope in ropes
        }

    def at(self, positions: torch.Tensor) -> dict[Hashable, torch.Tensor]:
        """For each RoPE, [tokens, head_dim] in fp32: the cosines and then the sines."""
        tables: dict[Hashable, torch.Tensor] = {}
        for rope, frequencies in self._frequencies.items():
            angles = positions[:, None] * frequencies
            tables[rope] = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.magnitude
        return tables
