"""Quantised checkpoints, each written and unpacked by its format's own library.

GPTQModel needs newer versions of torch and NumPy than Triton allows, so `gptq` follows its source.
MXFP4's codes are drawn at random, and transformers unpacks them.
"""

import importlib.util
import json
import shutil
import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.support.folders import edit_json
from tests.support.judge import Judge
from tests.support.tiny import Tiny

# Each writer takes an [out, in] matrix. It returns the tensors by the endings of their keys, the
# fp32 matrix that they stand for, and the quantization_config.


def bnb_4bit(weight, kind="nf4", double=False, storage=torch.uint8, block=64, dtype=torch.bfloat16):
    functional = pytest.importorskip("bitsandbytes.functional")
    torch.compiler.set_stance("force_eager")  # or it compiles its code for odd shapes
    packed, state = functional.quantize_4bit(
        weight.to(dtype), None, None, block, double, kind, storage
    )
    parts = {f".weight.{key}": x for key, x in state.as_dict(packed=True).items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind)
    return parts | {".weight": packed}, functional.dequantize_4bit(packed, state), config.to_dict()


def bnb_8bit(weight):
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, scales, _ = functional.int8_vectorwise_quant(weight.half())
    parts = {".weight": codes, ".SCB": scales, ".weight_format": torch.tensor(0, dtype=torch.uint8)}
    config = transformers.BitsAndBytesConfig(load_in_8bit=True).to_dict()
    return parts, functional.int8_vectorwise_dequant(codes, scales), config


def _affine(weight, groups, bits, symmetric=False):
    """Scales in fp16 and zero points, as [out, groups]."""
    most, columns = 2**bits - 1, [weight[:, groups == g] for g in range(int(groups.max()) + 1)]
    low = torch.stack([own.amin(1) for own in columns], 1).clamp_max(0)
    high = torch.stack([own.amax(1) for own in columns], 1).clamp_min(0)
    if symmetric:
        low = -(high := torch.maximum(high, -low))
    scales = ((high - low) / most).half().float()
    zeros = torch.full_like(low, (most + 1) / 2) if symmetric else (-low / scales).round()
    numbers = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, most)
    return numbers, scales, zeros.clamp(0, most)


def gptq(weight, bits=4, size=32, ordered=False, symmetric=False, version="gptq"):
    def words(numbers):  # along the first axis
        shifts = torch.arange(0, 32, bits)[:, None]
        return (numbers.long().unflatten(0, (-1, len(shifts))) << shifts).sum(1).to(torch.int32)

    columns = weight.shape[1]
    places = torch.randperm(columns) if ordered else torch.arange(columns)
    groups = places // (size if size > 0 else columns)
    numbers, scales, zeros = _affine(weight, groups, bits, symmetric)
    ones = words(torch.ones(32 // bits, 1)) * (version == "gptq")
    parts = {".qweight": words(numbers.T), ".qzeros": words(zeros).T - ones}
    parts |= {".scales": scales.T.half(), ".g_idx": groups.int()}
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": ordered}
    config |= {"sym": symmetric, "checkpoint_format": version}
    return parts, (numbers - zeros[:, groups]) * scales[:, groups], config


def _awq_module(name):
    """Without the package's own imports, which need an older transformers."""
    if "awq" not in sys.modules:
        if (spec := importlib.util.find_spec("awq")) is None:
            pytest.skip("AutoAWQ is not installed")
        (root,) = spec.submodule_search_locations
        for package in ("awq", "awq.modules", "awq.modules.linear", "awq.utils"):
            sys.modules[package] = ModuleType(package)
            sys.modules[package].__path__ = ["/".join([root, *package.split(".")[1:]])]
    return importlib.import_module(name)


def awq(weight, size=64):
    groups = torch.arange(weight.shape[1]) // size
    numbers, scales, zeros = _affine(weight, groups, 4)
    linear = torch.nn.Linear(*weight.T.shape, bias=False)
    linear.weight.data = (numbers - zeros[:, groups]) * scales[:, groups]
    kind = _awq_module("awq.modules.linear.gemm").WQLinear_GEMM
    own = kind.from_linear(linear, 4, size, False, scales.T.contiguous(), zeros.T.contiguous())
    unpack = _awq_module("awq.utils.packing_utils").dequantize_gemm
    plain = unpack(own.qweight, own.qzeros, own.scales.float(), 4, size).T
    config = {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}
    return {f".{key}": x for key, x in own.state_dict().items()}, plain, config


def compressed(weight, kind="pack-quantized", **options):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = library.quantization.QuantizationArgs(**options)
    scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    height, width = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    height = len(weight) if arguments.strategy == "tensor" else height
    blocks = weight.view(-1, height, weight.shape[1] // width, width)
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
    if arguments.strategy == "tensor":
        scales, zeros = scales[0], zeros[0]
    state = {
        "weight": weight,
        "weight_scale": scales.bfloat16().float(),
        "weight_zero_point": zeros,
    }
    compressor = library.compressors.BaseCompressor.get_value_from_registry(kind)
    state = compressor.compress(state, scheme)
    plain = compressor.decompress(state, scheme)["weight"]
    state |= {"weight_scale": state["weight_scale"].bfloat16(), "input_scale": torch.ones(1)}
    config = library.quantization.QuantizationConfig(
        config_groups={"all": scheme}, format=kind, quantization_status="compressed"
    )
    return {f".{key}": x for key, x in state.items()}, plain, json.loads(config.model_dump_json())


def fp8(weight, block=(32, 64)):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    owner = SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(owner).convert({"x.weight": weight}).values()
    plain = Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
    return {".weight": codes, ".weight_scale_inv": scales}, plain, config.to_dict()


def mlx(weight, bits=4, size=64):
    core = pytest.importorskip("mlx.core")
    words, *factors = core.quantize(core.array(weight.half().numpy()), size, bits)
    plain = core.dequantize(words, *(x.astype(core.float32) for x in factors), size, bits)
    words, scales, biases, plain = (torch.from_numpy(np.array(x)) for x in (words, *factors, plain))
    parts = {".weight": words, ".scales": scales, ".biases": biases}
    return parts, plain, {"group_size": size, "bits": bits, "mode": "affine"}


def mxfp4(stack):
    """From [experts, in, out]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    grid = (len(stack), stack.shape[2], stack.shape[1] // 32)
    blocks = torch.randint(256, (*grid, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, grid, dtype=torch.uint8)
    plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, plain, {"quant_method": "mxfp4"}


_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
_FLOAT = partial(compressed, kind="float-quantized", type="float")
FORMATS = {
    "nf4": bnb_4bit,
    "nf4, double, stored as bf16": partial(bnb_4bit, double=True, storage=torch.bfloat16),
    "fp4 of fp16, in blocks that span rows": partial(
        bnb_4bit, kind="fp4", block=256, dtype=torch.half
    ),
    "bitsandbytes int8": bnb_8bit,
    "gptq": partial(gptq, symmetric=True),
    "gptq, activation order": partial(gptq, ordered=True),
    "gptq v2, 8 bits, no groups": partial(gptq, bits=8, size=-1, version="gptq_v2"),
    "awq": awq,
    "compressed int4": partial(compressed, **_INT4),
    "compressed int4, zero points": partial(compressed, symmetric=False, **_INT4),
    "compressed int8, packed": partial(compressed, strategy="channel"),
    "compressed int8, zero points": partial(
        compressed, kind="int-quantized", strategy="channel", symmetric=False
    ),
    "compressed fp8": partial(_FLOAT, strategy="tensor"),
    "compressed fp8, blocks": partial(_FLOAT, strategy="block", block_structure=[32, 64]),
    "fp8, blocks": fp8,
    "mlx": mlx,
    "mlx, 8 bits": partial(mlx, bits=8, size=32),
}


def is_projection(key, tensor):
    is_router = key.endswith((".gate.weight", ".router.weight"))
    return ".layers." in key and key.endswith(".weight") and tensor.ndim == 2 and not is_router


def quantise(tiny, folder, write, chosen=is_projection):
    """A copy of the model with those matrices quantised. Its judge has their unpacked values."""
    stored, plain = (shutil.copytree(tiny.model, folder / name) for name in ("model", "unpacked"))
    tensors = safetensors.torch.load_file(tiny.model / "model.safetensors")
    packed, unpacked = dict(tensors), dict(tensors)
    torch.manual_seed(0)
    for key, tensor in tensors.items():
        if chosen(key, tensor):
            parts, unpacked[key], config = write(packed.pop(key).float())
            packed |= {key.removesuffix(".weight") + end: x.clone() for end, x in parts.items()}
    for target, own in ((stored, packed), (plain, {k: x.float() for k, x in unpacked.items()})):
        own = {key: tensor.contiguous() for key, tensor in own.items()}
        safetensors.torch.save_file(own, target / "model.safetensors", {"format": "pt"})
    keys = ["quantization_config"] + ["quantization"] * ("quant_method" not in config)
    edit_json(stored / "config.json", **dict.fromkeys(keys, config))
    result = Tiny(stored, tiny.adapters)
    result.judge = Judge(plain, tiny.adapters)
    return result
