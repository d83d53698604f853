"""compressed-tensors: whole numbers of 4 or 8 bits, packed or not, and FP8."""

import torch

from loraplex.kernels.layout import FP8, Code
from loraplex.layers.coded import Coded
from loraplex.loading.quantized.fp8 import by_row, fp8_codes
from loraplex.loading.quantized.scheme import (
    Parts,
    Scheme,
    count_bits,
    given_groups,
    in_groups,
    unpack,
    with_zero_points,
)
from loraplex.models.quantization import Quantization, members


class CompressedTensors(Scheme):
    ENDINGS = (
        *(".weight_packed", ".weight_scale", ".weight_zero_point"),
        *(".weight_g_idx", ".weight_shape"),
    )

    def __init__(self, quantization: Quantization) -> None:
        super().__init__(quantization)
        groups = members(self.options.get("config_groups"))
        kinds = [own for group in groups if isinstance(own := group.get("weights"), dict)]
        blocks = [own for kind in kinds if isinstance(own := kind.get("block_structure"), list)]
        self._heights = [size for block in blocks for size in block[:1]]
        self._widths = [size for block in blocks for size in block[1:]]
        self._widths += [kind.get("group_size") for kind in kinds]
        self._needs_zeros = all(kind.get("symmetric") is False for kind in kinds)
        self._needs_order = all(
            kind.get("actorder") in ("group", "dynamic", True) for kind in kinds
        )

    def read(self, parts: Parts, rows: int, columns: int) -> Coded:
        scales = by_row(parts, parts.factors(".weight_scale"), rows, self._heights)
        if self._needs_order or (
            ".weight_g_idx" in parts and parts.take(".weight_g_idx").max() >= 0
        ):
            groups = given_groups(parts, ".weight_g_idx", columns, scales.shape[1])
        else:
            groups = in_groups(parts, columns, scales.shape[1], self._widths)
        if ".weight_packed" in parts:
            words = parts.take(".weight_packed")
            bits = count_bits(parts, words.shape[-1], columns)
            words = parts.take(".weight_packed", [torch.int32], rows, words.shape[-1])
            numbers = unpack(words, bits)[:, :columns]
        elif parts.take(".weight").dtype == FP8:
            if ".weight_zero_point" in parts and parts.take(".weight_zero_point").float().any():
                raise parts.damaged(f"{parts.stem} is FP8 with zero points")
            return Coded(Code.FP8, fp8_codes(parts, rows, columns), scales, groups)
        else:
            bits = 8
            numbers = parts.take(".weight", [torch.int8], rows, columns).view(torch.uint8) ^ 128
        return with_zero_points(numbers, bits, self._zeros(parts, bits, scales), scales, groups)

    def _zeros(self, parts: Parts, bits: int, scales: torch.Tensor) -> torch.Tensor:
        """Unsigned, as the packed numbers are."""
        (rows, count), middle = scales.shape, 2 ** (bits - 1)
        if ".weight_zero_point" not in parts and not self._needs_zeros:
            return torch.full(scales.shape, middle)
        zeros = parts.take(".weight_zero_point", [torch.int8, torch.int32])
        if zeros.dtype == torch.int32:
            words = parts.take(".weight_zero_point", (), -(-rows * bits // 32), count)
            return unpack(words.T, bits)[:, :rows].T
        zeros = by_row(parts, zeros, rows, self._heights)
        if zeros.shape != scales.shape:
            raise parts.damaged(f"{parts.stem} does not have a zero point for each scale")
        return zeros.int() + middle
