"""transformers' processor for a vision-language model: a picture to pixels and placeholders."""

import copy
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

from loraplex.models.native import VISION_FAMILIES, family_of
from loraplex.models.vision_families import HOSTED_VISION_FAMILIES
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.text.pixtral import PixtralProcessor

_IMAGE_PROCESSORS = {
    "CLIP": "clip",
    "Gemma3": "gemma3",
    "Gemma4": "gemma4",
    "Idefics3": "idefics3",
    "Llava": "llava",
    "LlavaNext": "llava_next",
    "Pixtral": "pixtral",
    "Qwen2VL": "qwen2_vl",
    "Siglip": "siglip",
    "SmolVLM": "smolvlm",
}
# A trainer may save its truncation, which a call would turn on for all of the tokenizer's users.
_AS_IT_IS = {"add_special_tokens": False, "truncation": False, "padding": False, "max_length": None}
_TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_FILES = ("preprocessor_config.json", "processor_config.json")


class Pixels(NamedTuple):
    token_ids: list[int]  # that stand for the picture
    takes_row: list[bool]  # for each, whether the tower gives its embedding
    tensors: dict[str, torch.Tensor]  # for the tower


def has_processor(folder: Path, raw: dict[str, Any]) -> bool:
    """`raw` is config.json. A hosted model without a processor's files still serves text."""
    if raw["model_type"] in HOSTED_VISION_FAMILIES and raw.get("vision_config", {}) is not None:
        return any((folder / name).exists() for name in _FILES)
    return raw["model_type"] in VISION_FAMILIES


class Processor:
    """Safe to call from any thread."""

    def __init__(self, folder: Path, tokenizer: Any, raw: dict[str, Any]) -> None:
        """`raw` is config.json. It may add the model's special tokens to the tokenizer."""
        config = transformers.AutoConfig.for_model(**copy.deepcopy(raw))
        hosted = HOSTED_VISION_FAMILIES.get(raw["model_type"])
        kind, image_class, defaults = _classes(folder, raw, config)
        saved, _ = kind.get_processor_dict(folder)
        self.chat_template = saved.get("chat_template")
        parts = {*kind.get_attributes(), "chat_template"}
        known = inspect.signature(kind).parameters.keys() - parts
        options = defaults | {key: x for key, x in saved.items() if key in known and x is not None}
        images = image_processor_class(image_class).from_pretrained(folder)
        self._processor = for_pictures(kind, images, tokenizer, **options)

        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

        # The first stands for a whole picture in a prompt, and the second for one of its rows.
        self.placeholder: str = self._processor.image_token
        self.row_id: int = config.image_token_id
        self.placeholder_id: int = getattr(config, "boi_token_index", self.row_id)
        if encode(self.placeholder) != [self.placeholder_id]:
            raise InvalidArgumentError(
                f"it does not read {self.placeholder} as the model's token {self.placeholder_id}"
            )
        self.marks, self.margin = (hosted.marks, hosted.margin) if hosted else (("", ""), "")
        self._before = encode(self.margin + self.placeholder)[:-1]
        self._after = encode(self.placeholder + self.margin)[1:]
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
        first, end = len(self._before), len(token_ids) - len(self._after)
        if token_ids[:first] + token_ids[end:] != self._before + self._after:
            raise InvalidArgumentError(
                "the processor puts words around an image, as with do_pan_and_scan, which is not "
                "implemented. Turn that off in the model's or adapter's processor config"
            )
        token_ids = token_ids[first:end]
        tensors = {name: value for name, value in outputs.items() if name not in _TEXT_OUTPUTS}
        return Pixels(token_ids, [token == self.row_id for token in token_ids], tensors)


def _classes(folder: Path, raw: dict[str, Any], config: Any) -> tuple[Any, str, dict[str, Any]]:
    """The processor's class, the name of its image processor, and its default arguments."""
    if hosted := HOSTED_VISION_FAMILIES.get(raw["model_type"]):
        is_ours = hosted.processor == PixtralProcessor.__name__
        kind = PixtralProcessor if is_ours else getattr(transformers, hosted.processor)
        return kind, hosted.image_processor, {}
    family = family_of(raw)
    settings, _ = ImageProcessingMixin.get_image_processor_dict(folder)
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    kind = getattr(transformers, family.PROCESSORS[raw["model_type"]])
    return kind, str(name), family.processor_defaults(config)


def for_pictures(kind: Any, images: Any, tokenizer: Any, **options: Any) -> Any:
    """That processor without its parts for video and sound, which would need torchvision."""
    parts = dict.fromkeys(kind.get_attributes())
    parts |= {"image_processor": images, "tokenizer": tokenizer}
    processor = kind.__new__(kind)
    processor.check_argument_for_proper_class = lambda *_: None
    processor.__init__(**parts, **options)
    del processor.check_argument_for_proper_class
    return processor


def image_processor_class(name: str) -> Any:
    """Pillow's, even beside torchvision, whose resizing differs a little.

    From its own module: in some versions, transformers' other ways to it ask for torchvision.
    """
    stem = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name)
    if (home := _IMAGE_PROCESSORS.get(stem)) is None:
        raise InvalidArgumentError(f"its image processor {name} is not implemented")
    module = importlib.import_module(f"transformers.models.{home}.image_processing_pil_{home}")
    return getattr(module, f"{stem}ImageProcessorPil")
