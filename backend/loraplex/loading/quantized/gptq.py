"""GPTQ, as AutoGPTQ and GPTQModel save it, with or without activation order."""

import torch

from loraplex.layers.coded import Coded
from loraplex.loading.quantized.scheme import (
    Parts,
    Scheme,
    count_bits,
    given_groups,
    in_groups,
    unpack,
    with_zero_points,
)

_ONES = {4: 0x11111111, 8: 0x01010101}


class Gptq(Scheme):
    ENDINGS = (".qweight", ".qzeros", ".scales", ".g_idx")

    def read(self, parts: Parts, rows: int, columns: int) -> Coded:
        count = len(parts.take(".scales"))
        bits = count_bits(parts, len(parts.take(".qweight")), columns)
        words = parts.take(".qweight", [torch.int32], -(-columns * bits // 32), rows)
        zeros = parts.take(".qzeros", [torch.int32], count, -(-rows * bits // 32))
        version = self.options.get("checkpoint_format") or self.options.get("format")
        if str(version).lower() != "gptq_v2":
            zeros = zeros + _ONES[bits]  # the first format takes one from each, a word at a time
        if ".g_idx" in parts:
            groups = given_groups(parts, ".g_idx", columns, count)
        elif self.options.get("desc_act") and count > 1:
            raise parts.damaged(f"{parts.stem}.g_idx is missing, which desc_act needs")
        else:
            groups = in_groups(parts, columns, count, [self.options.get("group_size")])
        numbers, scales = unpack(words.T, bits)[:, :columns], parts.factors(".scales", count, rows)
        return with_zero_points(numbers, bits, unpack(zeros, bits)[:, :rows].T, scales.T, groups)
