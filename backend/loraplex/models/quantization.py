"""What a model's config says of how its weights are quantised. It needs neither them nor torch."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import read_object

_CT_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_GPTQ_FORMATS = ("gptq", "gptq_v2")
# For each method, the options that change what the tensors mean, and the values implemented.
_IMPLEMENTED: dict[str, dict[str, tuple[Any, ...]]] = {
    "bitsandbytes": {"bnb_4bit_quant_type": ("nf4", "fp4"), "llm_int8_has_fp16_weight": (False,)},
    "gptq": {
        "bits": (4, 8),
        "checkpoint_format": _GPTQ_FORMATS,
        "format": _GPTQ_FORMATS,
        "is_marlin_format": (False,),
        "pack_dtype": ("int32",),
        "adapter": (),
        "rotation": (),
    },
    "awq": {"bits": (4,), "version": ("gemm",), "format": ("gemm",), "zero_point": (True,)},
    "compressed-tensors": {
        "format": (*_CT_FORMATS, "mixed-precision"),
        "quantization_status": ("compressed", "frozen"),
        "transform_config": ({},),
    },
    "fp8": {"fmt": ("e4m3",), "expert_dtype": ("fp8",)},
    "mxfp4": {},
    "mlx": {"bits": (4, 8), "mode": ("affine",)},
}


class Quantization(NamedTuple):
    method: str
    options: Mapping[str, Any]


def read_quantization(folder: Path) -> Quantization | None:
    """Raises for a method or a variant that is not implemented."""
    raw = read_object(folder / "config.json")
    text = raw.get("text_config")
    options = raw.get("quantization") or raw.get("quantization_config")
    options = options or (text.get("quantization_config") if isinstance(text, dict) else None)
    if not options and (folder / "quantize_config.json").exists():  # as AutoGPTQ saved it
        options = {"quant_method": "gptq"} | read_object(folder / "quantize_config.json")
    if not options:
        return None
    if not isinstance(options, dict) or (method := _method(raw, options)) not in _IMPLEMENTED:
        name = options.get("quant_method", options) if isinstance(options, dict) else options
        raise InvalidArgumentError(
            f"the model's quantization_config is {shown(name)}, which is not implemented. "
            f"These are: {', '.join(_IMPLEMENTED)}"
        )
    for key, value, allowed in _choices(method, options):
        if (
            value is not None
            and (value.lower() if isinstance(value, str) else value) not in allowed
        ):
            raise InvalidArgumentError(
                f"the model's {method} quantization_config sets {key} to {shown(value)}, which is "
                f"not implemented. It may be {' or '.join(map(str, allowed)) or 'only null'}"
            )
    return Quantization(method, options)


def members(value: Any) -> list[dict[str, Any]]:
    """The objects in an object."""
    return [x for x in value.values() if isinstance(x, dict)] if isinstance(value, dict) else []


def _method(raw: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    if "quant_method" in options:
        return str(options["quant_method"]).lower()
    if options.get("load_in_4bit") or options.get("load_in_8bit"):
        return "bitsandbytes"
    return "mlx" if raw.get("quantization") and "group_size" in options else ""


def _choices(method: str, options: Mapping[str, Any]) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """Each option that matters, with its value and the values that are implemented."""
    # These two let single modules have other options.
    overrides = {"mlx": members(options), "gptq": members(options.get("dynamic"))}.get(method, [])
    for own in (options, *overrides):
        yield from ((key, own.get(key), values) for key, values in _IMPLEMENTED[method].items())
    if method == "compressed-tensors":
        for sparsity in members({"": options.get("sparsity_config")}):
            yield "sparsity_config's format", sparsity.get("format"), ("dense",)
        for group in members(options.get("config_groups")):
            yield "format", group.get("format"), _CT_FORMATS
            for weights in members({"": group.get("weights")}):
                is_float = weights.get("type") == "float"
                yield "num_bits", weights.get("num_bits"), (8,) if is_float else (4, 8)
                yield "strategy", weights.get("strategy"), ("tensor", "channel", "group", "block")
