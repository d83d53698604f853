"""LLaVA and LLaVA-NeXT: a placeholder for each patch, of one crop or of a grid of them."""

from typing import Any

CLASSES = ("LlavaForConditionalGeneration", "LlavaNextForConditionalGeneration")
TEXT_MODULE = "language_model"
TOWERS = ("clip_vision_model", "siglip_vision_model")
PROCESSORS = {"llava": "LlavaProcessor", "llava_next": "LlavaNextProcessor"}


def processor_defaults(config: Any) -> dict[str, Any]:
    """Older checkpoints have no processor_config.json, since the model did the counting."""
    return {
        "patch_size": config.vision_config.patch_size,
        "vision_feature_select_strategy": config.vision_feature_select_strategy,
        "num_additional_image_tokens": int(config.vision_config.model_type == "clip_vision_model"),
    }
