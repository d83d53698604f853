"""AWQ in its GEMM layout, where a word holds one input's weights for eight outputs."""

import torch

from loraplex.layers.coded import Coded
from loraplex.loading.quantized.scheme import Parts, Scheme, in_groups, unpack, with_zero_points


class Awq(Scheme):
    ENDINGS = (".qweight", ".qzeros", ".scales")

    def read(self, parts: Parts, rows: int, columns: int) -> Coded:
        def numbers(ending: str, length: int) -> torch.Tensor:
            # A word has the four even outputs, and then the four odd ones.
            words = parts.take(ending, [torch.int32], length, -(-rows // 8))
            return unpack(words, 4).view(length, -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)[:rows]

        count = len(parts.take(".scales"))
        groups = in_groups(parts, columns, count, [self.options.get("group_size")])
        zeros, scales = numbers(".qzeros", count), parts.factors(".scales", count, rows)
        return with_zero_points(numbers(".qweight", columns), 4, zeros, scales.T, groups)
