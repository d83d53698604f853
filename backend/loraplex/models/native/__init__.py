"""The native families. Each `model_type` has a module, with:

CLASSES      the architectures that it serves
IMPLEMENTED  options that would change the arithmetic, and the values that the decoder has
parse        only where transformers has no config class: makes one from config.json
describe     turns transformers' config into an Architecture

A vision-language family has one of those as its language model, and instead of the last three:

TEXT_MODULE         what its model in transformers calls the language model
TOWERS              the `model_type`s that its vision tower may have, if there is a choice
PROCESSORS          transformers' processor class, by `model_type`
processor_defaults  that class's arguments, where the checkpoint's files lack them
"""

import importlib
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import read_object
from loraplex.runtime.settings import Settings

if TYPE_CHECKING:
    from loraplex.models.native.architecture import Architecture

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
VISION_FAMILIES = {
    "idefics3": "idefics3",
    "smolvlm": "idefics3",
    "llava": "llava",
    "llava_next": "llava",
}
# How the names end of the classes that have no LM head.
HEADLESS = ("Model", "ForSequenceClassification", "ForTokenClassification")
_LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen3", "phi3")
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "rope_interleaved": (False,),
}


def is_native(raw: Mapping[str, Any]) -> bool:
    """Whether config.json names a native family. It may still set an option that is refused."""
    return str(raw.get("model_type")) in _FAMILIES | VISION_FAMILIES


def family_of(raw: Mapping[str, Any]) -> Any:
    return importlib.import_module(f"{__name__}.{(_FAMILIES | VISION_FAMILIES)[raw['model_type']]}")


def read_architecture(folder: Path, settings: Settings | None = None) -> "Architecture":
    from transformers import AutoConfig

    raw = read_object(folder / "config.json")
    if not is_native(raw):
        raise _unknown(raw)
    family = family_of(raw)
    classes = [str(name) for name in raw.get("architectures") or ()]
    stem = re.sub("(ForCausalLM|LMHeadModel)$", "", family.CLASSES[0])
    is_headless = bool(classes) and {*classes} <= {stem + ending for ending in HEADLESS}
    if not is_headless and not {*classes} <= {*family.CLASSES}:
        raise _unknown(raw)
    _check_options(raw, getattr(family, "IMPLEMENTED", {}))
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
    if raw["model_type"] in VISION_FAMILIES:
        return _describe_with_vision(config, raw.get("text_config") or {}, family)
    own = family.describe(config)
    return replace(own, generates=False, tied_head=True) if is_headless else own


def _describe_with_vision(config: Any, raw: Mapping[str, Any], whole: Any) -> "Architecture":
    from loraplex.models.vision import describe_vision

    kinds = {"vision tower": config.vision_config, "language model": config.text_config}
    for (part, own), known in zip(kinds.items(), (whole.TOWERS, _LANGUAGE_MODELS), strict=True):
        if known and own.model_type not in known:
            raise InvalidArgumentError(
                f"the model's {part} is a {own.model_type}, and may be only {', '.join(known)}"
            )
    family = family_of({"model_type": config.text_config.model_type})
    _check_options(raw, family.IMPLEMENTED)
    text = family.describe(config.text_config)
    return replace(
        text,
        family=config.model_type,
        prefix=f"model.{whole.TEXT_MODULE}.",
        tied_head=config.tie_word_embeddings,
        vision=describe_vision(config, whole.TEXT_MODULE),
    )


def _check_options(raw: Mapping[str, Any], implemented: Mapping[str, tuple[Any, ...]]) -> None:
    for option, values in {**_IMPLEMENTED, **implemented}.items():
        if raw.get(option) not in (None, *values):
            raise InvalidArgumentError(
                f"the model's config sets {option} to {shown(raw[option])}, "
                "which is not implemented"
            )


def _unknown(raw: Mapping[str, Any]) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the architecture {shown(raw.get('architectures'))} (model_type "
        f"{shown(raw.get('model_type'))}) is not supported natively. The native "
        f"families are {', '.join(_FAMILIES | VISION_FAMILIES)}"
    )
