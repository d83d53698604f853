"""Mistral 3's processor, since transformers' own cannot be imported without torchvision."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers


@dataclass
class PixtralProcessor:
    """As much of transformers' as `Processor` uses."""

    image_processor: Any
    tokenizer: Any
    _: KW_ONLY
    patch_size: int = 16
    spatial_merge_size: int = 1
    image_token: str = "[IMG]"
    image_break_token: str = "[IMG_BREAK]"
    image_end_token: str = "[IMG_END]"

    @staticmethod
    def get_processor_dict(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        # Named only here, since it takes seconds to import and a text model does without it.
        return transformers.ProcessorMixin.get_processor_dict(folder)

    @staticmethod
    def get_attributes() -> list[str]:
        return ["image_processor", "tokenizer"]

    def __call__(self, images: Any, **_: Any) -> dict[str, torch.Tensor]:
        """One picture is a token for each merged patch, with a mark at the end of each row."""
        side = self.patch_size * self.spatial_merge_size
        outputs = dict(self.image_processor(images[0], patch_size=side, return_tensors="pt"))
        height, width = (int(length) // side for length in outputs["image_sizes"][0])
        text = self.image_break_token.join([self.image_token * width] * height)
        token_ids = self.tokenizer.encode(text + self.image_end_token, add_special_tokens=False)
        return outputs | {"input_ids": torch.tensor([token_ids])}
