"""One module for each `model_type`, with:

CLASSES      the architectures that it serves
IMPLEMENTED  options that would change the arithmetic, and the values that the decoder has
parse        only where transformers has no config class: makes one from config.json
describe     which turns transformers' config into ours
"""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loraplex.errors import InvalidArgumentError, shown
from loraplex.parsing import read_object
from loraplex.settings import Settings

if TYPE_CHECKING:
    from loraplex.models.config import ModelConfig

# By name, so that `serve` can refuse a model before it downloads weights or imports torch.
_FAMILIES = {
    "llama": "llama",
    "mistral": "mistral",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "phi3": "phi3",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gpt2": "gpt2",
    "baichuan": "baichuan",
}
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "quantization_config": (),
    "rope_interleaved": (False,),
}


def check_family(raw: Mapping[str, Any]) -> None:
    if str(raw.get("model_type")) not in _FAMILIES:
        raise _unknown(raw)


def read_config(folder: Path, settings: Settings | None = None) -> "ModelConfig":
    from transformers import AutoConfig

    raw = read_object(folder / "config.json")
    check_family(raw)
    family = importlib.import_module(f"{__name__}.{_FAMILIES[raw['model_type']]}")
    if any(name not in family.CLASSES for name in raw.get("architectures") or ()):
        raise _unknown(raw)
    for option, values in (_IMPLEMENTED | family.IMPLEMENTED).items():
        if raw.get(option) not in (None, *values):
            raise InvalidArgumentError(
                f"the model's config sets {option} to {shown(raw[option])}, "
                "which is not implemented"
            )
    for name in ("baichuan_positions", "baichuan_version"):
        raw[name] = getattr(settings, name, None)
        if raw[name] and raw["model_type"] != "baichuan":
            raise InvalidArgumentError(f"{name} is set, but the model is a {raw['model_type']}")
    try:
        config = family.parse(raw) if hasattr(family, "parse") else AutoConfig.for_model(**raw)
    except KeyError as error:
        raise InvalidArgumentError(f"the model's config lacks {error}") from None
    except Exception as error:  # transformers' validators raise many kinds
        raise InvalidArgumentError(f"transformers rejects the model's config: {error}") from error
    return family.describe(config)


def _unknown(raw: Mapping[str, Any]) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the architecture {shown(raw.get('architectures'))} (model_type "
        f"{shown(raw.get('model_type'))}) is not supported. Loraplex serves causal language "
        f"models of the types {', '.join(_FAMILIES)}"
    )
