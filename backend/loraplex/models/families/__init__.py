"""One module for each `model_type`. Its `describe` turns transformers' config into ours."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loraplex.errors import InvalidArgumentError, shown
from loraplex.models.config import ModelConfig
from loraplex.models.families import llama, mistral, qwen2, qwen3
from loraplex.parsing import read_object

_FAMILIES = {"llama": llama, "mistral": mistral, "qwen2": qwen2, "qwen3": qwen3}

# Options that would change the arithmetic, with the values that the decoder does implement.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "quantization_config": (),
    "rope_interleaved": (False,),
}


def check_supported(raw: Mapping[str, Any]) -> None:
    """Refuses what config.json alone rules out. Quick, so it can run before a download."""
    family = raw.get("model_type")
    architectures = raw.get("architectures") or []
    if family not in _FAMILIES or any(a not in _FAMILIES[family].CLASSES for a in architectures):
        raise InvalidArgumentError(
            f"the architecture {', '.join(architectures) or 'in config.json'} "
            f"(model_type {family!r}) is not supported. Loraplex serves "
            + ", ".join(module.CLASSES[0] for module in _FAMILIES.values())
        )
    for option, values in _IMPLEMENTED.items():
        if raw.get(option) not in (None, *values):
            raise InvalidArgumentError(
                f"the model's config sets {option} to {shown(raw[option])}, "
                "which is not implemented"
            )


def read_config(folder: Path) -> ModelConfig:
    from transformers import AutoConfig

    raw = read_object(folder / "config.json")
    check_supported(raw)
    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:  # transformers' validators raise many kinds
        raise InvalidArgumentError(f"transformers rejects the model's config: {error}") from error
    return _FAMILIES[raw["model_type"]].describe(config)
