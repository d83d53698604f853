"""--quantize nf4: rounds a plain checkpoint's linear modules as bitsandbytes does for QLoRA."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from loraplex.layers.coded import Coded, Matrix, dense
from loraplex.layers.modules import Module
from loraplex.loading.quantized.bitsandbytes import in_blocks
from loraplex.models.protocol import BaseWeights
from loraplex.models.spec import ModelSpec

# The quantiles of a normal distribution, from appendix E of the QLoRA paper.
_VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_BLOCK, _NESTED_BLOCK = 64, 256
_BLOCKS_AT_ONCE = 2**14


def as_served(
    source: BaseWeights, spec: ModelSpec, quantize: str | None, device: torch.device
) -> BaseWeights:
    """The weights that adapters are to be applied to."""
    if quantize not in ("nf4", "nf4-double"):
        return source
    tower = frozenset(own.parameter("weight") for own in spec.vision_modules if own.is_linear)
    return _Rounded(source, tower, quantize == "nf4-double", device)


def to_nf4(weight: torch.Tensor, *, double: bool) -> Coded:
    """`double` also rounds the scales to 8 bits."""
    values = torch.tensor(_VALUES, device=weight.device)
    codes, scales = _round_blocks(weight.flatten(), _BLOCK, values)
    if double:
        offset, table = scales.mean(), _scale_values().to(weight.device)
        inner, outer = _round_blocks(scales - offset, _NESTED_BLOCK, table)
        scales = table[inner.long()] * outer.repeat_interleave(_NESTED_BLOCK)[: len(inner)] + offset
    return in_blocks(codes.view(weight.shape), scales, _BLOCK, values)


@dataclass(frozen=True)
class _Rounded:
    """A `BaseWeights`. As in transformers, the LM head and stacks of experts are left plain."""

    source: BaseWeights
    tower: frozenset[str]  # the weights of its linear modules
    double: bool
    device: torch.device

    @property
    def is_tied(self) -> bool:
        return self.source.is_tied

    def matrix(self, module: Module) -> Matrix:
        if module.kind != "linear":
            return self.source.matrix(module)
        return self._round(self.source.weight(module))

    def weight(self, module: Module) -> torch.Tensor:
        return self.source.weight(module) if module.is_norm else dense(self.matrix(module)).cpu()

    def bias(self, module: Module) -> torch.Tensor | None:
        return self.source.bias(module)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self.source.read(name, *shape)
        return self._round(tensor).dense().cpu() if name in self.tower else tensor

    def __contains__(self, name: str) -> bool:
        return name in self.source

    def _round(self, weight: torch.Tensor) -> Coded:
        return to_nf4(weight.to(self.device), double=self.double)


def _round_blocks(
    numbers: torch.Tensor, size: int, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the index of each number's nearest value, and each block's largest magnitude."""
    codes, scales, borders = [], [], (values[:-1] + values[1:]) / 2
    for part in numbers.split(size * _BLOCKS_AT_ONCE):
        blocks = functional.pad(part.float(), (0, -len(part) % size)).view(-1, size)
        scales.append(blocks.abs().amax(1))
        # By the reciprocal, since a division would tip a few numbers over a border.
        scaled = blocks * scales[-1].clamp_min(1e-38).reciprocal()[:, None]
        codes.append(torch.bucketize(scaled, borders).to(torch.uint8).flatten()[: len(part)])
    return torch.cat(codes), torch.cat(scales)


def _scale_values() -> torch.Tensor:
    """The 8-bit dynamic type: for each power of ten, twice as many even steps as for the last."""
    sizes = []
    for power in range(7):
        edges = torch.linspace(0.1, 1, 2**power + 1)
        sizes.append(10.0 ** (power - 6) * ((edges[:-1] + edges[1:]) / 2))
    positive = torch.cat(sizes)
    return torch.cat([-positive.flip(0), torch.zeros(1), positive, torch.ones(1)])
