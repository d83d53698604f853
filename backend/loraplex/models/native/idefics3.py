"""Idefics3 and SmolVLM: a picture is cut into crops, each with a fixed number of placeholders."""

from typing import Any

CLASSES = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
TEXT_MODULE = "text_model"
TOWERS = ()
# SmolVLM's own writes the same prompts, but needs torchvision for its videos.
PROCESSORS = {"idefics3": "Idefics3Processor", "smolvlm": "Idefics3Processor"}


def processor_defaults(config: Any) -> dict[str, Any]:
    side = config.vision_config.image_size // config.vision_config.patch_size
    return {"image_seq_len": side**2 // config.scale_factor**2}
