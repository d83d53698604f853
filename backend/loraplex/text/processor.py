"""transformers' processor for a vision-language model: a picture to pixels and placeholders."""

import hashlib
import importlib
import inspect
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from transformers.image_processing_base import ImageProcessingMixin

from loraplex.models.native import family_of
from loraplex.runtime.errors import InvalidArgumentError

_IMAGE_PROCESSORS = {
    "CLIP": "clip",
    "Idefics3": "idefics3",
    "Llava": "llava",
    "LlavaNext": "llava_next",
    "Siglip": "siglip",
    "SmolVLM": "smolvlm",
}
# A trainer may save its truncation, which a call would turn on for all of the tokenizer's users.
_AS_IT_IS = {"add_special_tokens": False, "truncation": False, "padding": False, "max_length": None}
_TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class Pixels(NamedTuple):
    token_ids: list[int]  # that stand for the picture
    num_placeholders: int  # among those
    tensors: dict[str, torch.Tensor]  # for the tower


class Processor:
    """Safe to call from any thread."""

    def __init__(self, folder: Path, tokenizer: Any, raw: dict[str, Any]) -> None:
        """`raw` is config.json. It may add the model's special tokens to the tokenizer."""
        config, family = transformers.AutoConfig.for_model(**raw), family_of(raw)
        kind = getattr(transformers, family.PROCESSORS[raw["model_type"]])
        saved, _ = kind.get_processor_dict(folder)
        self.chat_template = saved.get("chat_template")
        known = inspect.signature(kind).parameters.keys() - {"image_processor", "chat_template"}
        options = {key: value for key, value in saved.items() if key in known and value is not None}
        options = family.processor_defaults(config) | options
        settings, _ = ImageProcessingMixin.get_image_processor_dict(folder)
        name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
        images = image_processor_class(str(name)).from_pretrained(folder)
        self._processor = kind(images, tokenizer, **options)
        self.placeholder: str = self._processor.image_token
        self.placeholder_id: int = config.image_token_id
        if tokenizer.encode(self.placeholder, add_special_tokens=False) != [self.placeholder_id]:
            raise InvalidArgumentError(
                f"it does not read {self.placeholder} as the model's token {self.placeholder_id}"
            )
        # The tokens that mark a picture's crops depend on the tokenizer's added ones.
        facts = (options, tokenizer.get_added_vocab(), images.to_dict())
        self.fingerprint = hashlib.sha256(
            json.dumps(facts, sort_keys=True, default=repr).encode()
        ).digest()

    def __call__(self, image: Image.Image) -> Pixels:
        outputs = self._processor(
            text=[self.placeholder], images=[[image]], return_tensors="pt", **_AS_IT_IS
        )
        token_ids = outputs["input_ids"][0].tolist()
        tensors = {name: value for name, value in outputs.items() if name not in _TEXT_OUTPUTS}
        return Pixels(token_ids, token_ids.count(self.placeholder_id), tensors)


def image_processor_class(name: str) -> Any:
    """Pillow's, even beside torchvision, whose resizing differs a little.

    From its own module: in some versions, transformers' other ways to it ask for torchvision.
    """
    stem = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name)
    if (home := _IMAGE_PROCESSORS.get(stem)) is None:
        raise InvalidArgumentError(f"its image processor {name} is not implemented")
    module = importlib.import_module(f"transformers.models.{home}.image_processing_pil_{home}")
    return getattr(module, f"{stem}ImageProcessorPil")
