"""bitsandbytes: NF4 and FP4 with a scale for each block of the flattened matrix, and 8 bits."""

import math
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from loraplex.kernels.layout import Code
from loraplex.layers.coded import Coded
from loraplex.loading.quantized.scheme import Parts, Scheme

_STATES = tuple(f".weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
_Size = Annotated[int, Field(gt=0)]


class _State(BaseModel, extra="forbid"):
    quant_type: Literal["nf4", "fp4"]
    blocksize: _Size
    dtype: Literal["float32", "bfloat16", "float16"]
    shape: tuple[int, int]
    nested_blocksize: _Size | None = None
    nested_dtype: Literal["float32"] = "float32"
    nested_offset: FiniteFloat | None = None


class Bitsandbytes(Scheme):
    ENDINGS = (
        *(".weight.absmax", ".weight.quant_map", ".weight.nested_absmax"),
        *(".weight.nested_quant_map", *_STATES, ".SCB", ".weight_format"),
    )

    def read(self, parts: Parts, rows: int, columns: int) -> Coded:
        if ".SCB" in parts or ".weight_format" in parts:
            return _read_8bit(parts, rows, columns)
        ending = next((own for own in _STATES if own in parts), _STATES[0])
        try:
            state = _State.model_validate_json(parts.take(ending, [torch.uint8]).numpy().tobytes())
        except ValidationError as error:
            fault = error.errors()[0]
            raise parts.damaged(f"{parts.stem}{ending}: {fault['loc']} {fault['msg']}") from None
        # Whatever its storage type, the tensor's bytes are the codes.
        packed, count = parts.take(".weight").flatten().view(torch.uint8), rows * columns
        if state.shape != (rows, columns) or len(packed) != -(-count // 2):
            raise parts.damaged(
                f"{parts.stem} is {list(state.shape)} in {len(packed)} bytes, where the config "
                f"implies {[rows, columns]}"
            )
        codes = torch.stack([packed >> 4, packed & 15], 1).flatten()[:count].view(rows, columns)
        scales = _read_scales(parts, state, -(-count // state.blocksize))
        # It widens weights to the dtype that they had, and adapters were trained on those.
        rounding = None if state.dtype == "float32" else getattr(torch, state.dtype)
        values = parts.factors(".weight.quant_map", 16)
        return in_blocks(codes, scales, state.blocksize, values, rounding)


def in_blocks(
    codes: torch.Tensor,
    scales: torch.Tensor,
    block_size: int,
    values: torch.Tensor,
    rounding: torch.dtype | None = None,
) -> Coded:
    """A block may run on into the next row, so a group is what divides both."""
    rows, columns = codes.shape
    size = math.gcd(columns, block_size)
    own = scales.repeat_interleave(block_size // size)[: codes.numel() // size].view(rows, -1)
    groups = torch.arange(columns, device=codes.device) // size
    return Coded(Code.NIBBLE, codes, own, groups, values=values, rounding=rounding)


def _read_scales(parts: Parts, state: _State, count: int) -> torch.Tensor:
    if state.nested_blocksize is None or state.nested_offset is None:
        return parts.factors(".weight.absmax", count)
    codes = parts.take(".weight.absmax", [torch.uint8], count)
    outer = parts.factors(".weight.nested_absmax", -(-count // state.nested_blocksize))
    values = parts.factors(".weight.nested_quant_map", 256)[codes.long()]
    return values * outer[torch.arange(count) // state.nested_blocksize] + state.nested_offset


def _read_8bit(parts: Parts, rows: int, columns: int) -> Coded:
    if ".weight_format" in parts and parts.take(".weight_format").any():
        raise parts.damaged(f"{parts.stem}.weight_format is a layout for one kind of GPU")
    codes = parts.take(".weight", [torch.int8], rows, columns).view(torch.uint8)
    scales = parts.factors(".SCB", rows)[:, None] / 127
    return Coded(Code.INT8, codes, scales, torch.zeros(columns, dtype=torch.int64))
