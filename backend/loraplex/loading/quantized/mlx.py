"""MLX's affine quantisation, which also covers embeddings."""

import torch

from loraplex.kernels.layout import Code
from loraplex.layers.coded import Coded
from loraplex.loading.quantized.scheme import Parts, Scheme, count_bits, in_groups, unpack
from loraplex.models.quantization import members


class Mlx(Scheme):
    ENDINGS = (".scales", ".biases")

    def read(self, parts: Parts, rows: int, columns: int) -> Coded:
        length, count = (parts.take(ending).shape[-1] for ending in (".weight", ".scales"))
        bits = count_bits(parts, length, columns)
        numbers = unpack(parts.take(".weight", [torch.uint32], rows, length), bits)[:, :columns]
        scales, offsets = (parts.factors(ending, rows, count) for ending in self.ENDINGS)
        sizes = [own.get("group_size") for own in (self.options, *members(self.options))]
        groups = in_groups(parts, columns, count, sizes)
        if bits == 4:
            return Coded(Code.NIBBLE, numbers, scales, groups, offsets)
        return Coded(Code.INT8, numbers ^ 128, scales, groups, offsets + 128 * scales)
