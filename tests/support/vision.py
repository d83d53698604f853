"""Tiny vision-language models, pictures, and their judge: transformers' own processor and model."""

import base64
import io
import json
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import peft
import torch
import transformers
from PIL import Image

from loraplex import Chunk, Request
from loraplex.text.processor import image_processor_class
from tests.support.engines import GREEDY
from tests.support.judge import Judge
from tests.support.tiny import END_OF_TURN, SIZES, Tiny, randomise, save_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'image' and m.role == 'user' %}<image>{% endif %}{{ part.text }}"
    "{% endfor %}<end>{% endfor %}assistant:"
)
_TOWER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_GRIDS = [[32, 64], [64, 32], [64, 64]]
_SQUARE = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
_CROPS = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
_PATCHES = {"patch_size": 8, "vision_feature_select_strategy": "default"}
_CLIP = {"vision_config": _TOWER | {"model_type": "clip_vision_model"}}

# name: the language model, the config, the image processor and its options, the processor and its
VISION_FAMILIES = {
    "idefics3": (
        "llama",
        {"vision_config": _TOWER, "scale_factor": 2},
        ("Idefics3ImageProcessorPil", _CROPS),
        ("Idefics3Processor", {"image_seq_len": 4}),
    ),
    "smolvlm": (
        "llama",
        {"vision_config": _TOWER, "scale_factor": 2, "tie_word_embeddings": True},
        ("SmolVLMImageProcessorPil", _CROPS),
        ("Idefics3Processor", {"image_seq_len": 4}),  # its own needs torchvision
    ),
    "llava": (
        "qwen2",
        _CLIP,
        ("CLIPImageProcessorPil", _SQUARE),
        ("LlavaProcessor", _PATCHES | {"num_additional_image_tokens": 1}),
    ),
    "llava-siglip": (
        "llama",
        {
            "vision_config": _TOWER | {"model_type": "siglip_vision_model"},
            "vision_feature_layer": -1,
            "vision_feature_select_strategy": "full",
        },
        ("SiglipImageProcessorPil", {"size": _SQUARE["crop_size"]}),
        ("LlavaProcessor", _PATCHES | {"vision_feature_select_strategy": "full"}),
    ),
    "llava_next": (
        "mistral",
        _CLIP | {"image_grid_pinpoints": _GRIDS},
        ("LlavaNextImageProcessorPil", _SQUARE | {"image_grid_pinpoints": _GRIDS}),
        ("LlavaNextProcessor", _PATCHES | {"num_additional_image_tokens": 1}),
    ),
}
LINEAR = {"target_modules": "all-linear"}
TEXT_ONLY = r".*(text|language)_model.*\.(q|down)_proj"
ADAPTERS = {"all": LINEAR | {"r": 5, "lora_alpha": 7}, "text": {"target_modules": TEXT_ONLY}}


def picture(seed=0, size=(50, 37)):
    """Blocks of colour, so that every crop and every turn of it differs."""
    blocks = np.random.RandomState(seed).randint(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def image_part(image):
    url = f"data:image/png;base64,{base64.b64encode(file_of(image)).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def show(parts, adapter=None, max_tokens=6, **sampling):
    """A request of texts, and of pictures or their files."""
    files = (file_of(part) if isinstance(part, Image.Image) else part for part in parts)
    chunks = [Chunk(x) if isinstance(x, str) else Chunk(x, "image/png") for x in files]
    sampling = GREEDY | {"max_tokens": max_tokens} | sampling
    return Request(chunks=chunks, adapter=adapter, sampling=sampling)


class VisionJudge(Judge):
    auto_class = transformers.AutoModelForImageTextToText

    def __init__(self, model, adapters, processor, dtype=torch.float32):
        super().__init__(model, adapters, dtype)
        self.processor = processor

    def inputs(self, parts, placeholder="<image>"):
        """The whole prompt goes through the processor at once, as its users send it."""
        text = "".join(part if isinstance(part, str) else placeholder for part in parts)
        images = [part for part in parts if not isinstance(part, str)]
        return self.processor(text=[text], images=[images] if images else None, return_tensors="pt")

    def check_inputs(self, adapter, inputs, answer):
        prompt = inputs["input_ids"][0].tolist()
        assert answer.num_input_tokens == len(prompt)
        images = {key: x for key, x in inputs.items() if key.startswith(("pixel", "image"))}
        self.check(adapter, prompt, answer, **images)

    def check_parts(self, adapter, parts, answer):
        self.check_inputs(adapter, self.inputs(parts), answer)


@dataclass
class TinyVision(Tiny):
    processor: object = None

    @cached_property
    def judge(self):
        return VisionJudge(self.model, self.adapters, self.processor)

    def add(self, name, options):
        """Saves that adapter, unless it is there."""
        if not (self.adapters / name).exists():
            save_vision_adapter(self.adapters / name, self.model, options)
        return name


def save_vision_adapter(folder, base, options, gain=0.5):
    model = VisionJudge.auto_class.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    randomise(((name, p) for name, p in model.named_parameters() if p.requires_grad), gain)
    model.save_pretrained(folder)


def save_vision_model(root, family):
    text_type, options, (images, image_options), (kind, processor_options) = VISION_FAMILIES[family]
    folder = root / "model"
    save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<image>", "<global-img>"], special_tokens=True)
    processor = getattr(transformers, kind)(
        image_processor_class(images)(**image_options),
        tokenizer,
        chat_template=TEMPLATE,
        **processor_options,
    )
    processor.save_pretrained(folder)

    torch.manual_seed(0)
    placeholder = "image_token_index" if family.startswith("llava") else "image_token_id"
    config = transformers.AutoConfig.for_model(
        family.partition("-")[0],
        text_config=SIZES | {"model_type": text_type, "pad_token_id": None},
        **json.loads(json.dumps(options)),
        **{placeholder: tokenizer.convert_tokens_to_ids("<image>")},
    )
    model = VisionJudge.auto_class.from_config(config)
    randomise(model.named_parameters(), gain=1.5)
    model.generation_config.eos_token_id = [END_OF_TURN]
    model.to(torch.bfloat16).save_pretrained(folder)
    tiny = TinyVision(folder, root / "adapters", processor)
    for name, options in ADAPTERS.items():
        tiny.add(name, options)
    return tiny
