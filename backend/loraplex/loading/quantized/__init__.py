"""Reads quantised checkpoints. Each scheme converts its tensors to `Coded` matrices, exactly."""

from pathlib import Path

from loraplex.loading.quantized.awq import Awq
from loraplex.loading.quantized.bitsandbytes import Bitsandbytes
from loraplex.loading.quantized.compressed import CompressedTensors
from loraplex.loading.quantized.fp8 import Fp8
from loraplex.loading.quantized.gptq import Gptq
from loraplex.loading.quantized.mlx import Mlx
from loraplex.loading.quantized.mxfp4 import Mxfp4
from loraplex.loading.quantized.scheme import Scheme
from loraplex.models.quantization import read_quantization

_SCHEMES: dict[str, type[Scheme]] = {
    "awq": Awq,
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mlx": Mlx,
    "mxfp4": Mxfp4,
}


def read_scheme(folder: Path) -> Scheme | None:
    found = read_quantization(folder)
    return _SCHEMES[found.method](found) if found else None
