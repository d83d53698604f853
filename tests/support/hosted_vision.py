"""Twins of the hosted multimodal types, with processors, and their judge."""

import importlib
import json
import sys

import tokenizers
import torch
import transformers

from loraplex.text.processor import for_pictures, image_processor_class
from tests.support.tiny import save_tokenizer
from tests.support.twins import linear_modules, save_twin, save_twin_adapter, shrink
from tests.support.vision import TinyVision, VisionJudge

_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_GEMMA_TOKENS = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
_SOUND = {"boa_token": "<boa>", "eoa_token": "<eoa>"}
_QWEN_IMAGES = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1600}}
_QWEN = ("<|vision_start|><|image_pad|><|vision_end|>", _QWEN_TOKENS, "Qwen2VL", _QWEN_IMAGES)
_GEMMA4 = (
    *("<soft>", _GEMMA_TOKENS | _SOUND, "Gemma4", {"patch_size": 2, "max_soft_tokens": 70}),
    *("Gemma4", {}, {"patch_size": 2, "position_embedding_size": 64, "use_clipped_linears": True}),
)
_PIXTRAL = {
    "image_token": "[IMG]",
    "image_break_token": "[IMG_BREAK]",
    "image_end_token": "[IMG_END]",
}
# What a template writes for a picture, the special tokens, the image processor and its options,
# the processor and its options, and the tower's config.
FAMILIES = {
    "gemma3": (
        *("<boi>", _GEMMA_TOKENS, "Gemma3", {"size": {"height": 48, "width": 48}}),
        *("Gemma3", {"image_seq_length": 36}, {"image_size": 48, "patch_size": 4}),
    ),
    "gemma4": _GEMMA4,
    "gemma4, bidirectional": _GEMMA4,
    "mistral3": (
        *("[IMG]", _PIXTRAL, "Pixtral", {"patch_size": 4, "size": {"longest_edge": 48}}),
        *(
            "Pixtral",
            {"patch_size": 4, "spatial_merge_size": 2},
            {"image_size": 48, "patch_size": 4},
        ),
    ),
    "qwen2_vl": (*_QWEN, "Qwen2VL", {}, {"patch_size": 4, "embed_dim": 64}),
    "qwen3_vl_moe": (*_QWEN, "Qwen3VL", {}, {"patch_size": 4, "deepstack_visual_indexes": [0]}),
    "qwen3_5_moe": (*_QWEN, "Qwen3VL", {}, {"patch_size": 4}),
    "qwen2_5_vl": (*_QWEN, "Qwen2_5_VL", {}, {"patch_size": 4, "window_size": 16}),
    "qwen3_vl": (
        *_QWEN,
        "Qwen3VL",
        {},
        {"patch_size": 4, "depth": 2, "deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5": (*_QWEN, "Qwen3VL", {}, {"patch_size": 4}),
}
_TEMPLATE = (
    "{%% for m in messages %%}{{ m.role }}:\n{%% for part in m.content %%}"
    "{%% if part.type == 'image' %%}%s{%% endif %%}{{ part.text }}"
    "{%% endfor %%}<end>{%% endfor %%}assistant:"
)


class HostedVisionJudge(VisionJudge):
    def __init__(self, tiny, placeholder):
        super().__init__(tiny.model, tiny.adapters, tiny.processor)
        self.placeholder = placeholder

    def inputs(self, parts):
        return super().inputs(parts, self.placeholder)

    def check_inputs(self, adapter, inputs, answer):
        prompt, more = inputs["input_ids"][0].tolist(), (0, len(answer.token_ids))
        assert answer.num_input_tokens == len(prompt)
        images = {key: x for key, x in inputs.items() if key.startswith(("pixel", "image"))}
        for key in (key for key in inputs if key.endswith("token_type_ids") and images):
            images[key] = torch.nn.functional.pad(inputs[key], more)
        self.check(adapter, prompt, answer, **images)


def processor_class(kind):
    """Pixtral's imports one function from a module that needs torchvision. Pillow's has it too."""
    if kind != "Pixtral":
        return getattr(transformers, f"{kind}Processor")
    home = "transformers.models.pixtral"
    sys.modules[name := f"{home}.image_processing_pixtral"] = importlib.import_module(
        f"{home}.image_processing_pil_pixtral"
    )
    try:
        own = importlib.import_module(f"{home}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[name]
    return own


def save_vision_twin(root, name):
    """Besides a twin's adapters it has "text", which leaves the tower alone."""
    placeholder, tokens, images, image_options, kind, options, tower = FAMILIES[name]
    model_type = name.partition(",")[0]
    config = shrink(type(transformers.AutoConfig.for_model(model_type)))
    save_tokenizer(root / "tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        root / "tokenizer", config=config, pad_token="</s>", extra_special_tokens=tokens
    )
    ids = {key: tokenizer.convert_tokens_to_ids(text) for key, text in tokens.items()}
    if model_type == "gemma4":
        config.vision_config = shrink(transformers.Gemma4VisionConfig)
        config.text_config.use_bidirectional_attention = "vision" if name != model_type else None
    config.vision_config.update(tower)
    config.update(
        {f"{key}_id": token for key, token in ids.items() if hasattr(config, f"{key}_id")}
    )
    config.update({"mm_tokens_per_image": 36} if model_type == "gemma3" else {})
    twin = save_twin(root, model_type, config)

    # As in Gemma's vocabulary, a line end merges with those that its processor adds.
    tokenizer.add_tokens(tokenizers.AddedToken("\n\n\n", special=False))
    processor = for_pictures(
        processor_class(kind),
        image_processor_class(f"{images}ImageProcessor")(**image_options),
        tokenizer,
        chat_template=_TEMPLATE % placeholder,
        **options,
    )
    tokenizer.chat_template = processor.chat_template
    tokenizer.save_pretrained(twin.model)
    processor.image_processor.save_pretrained(twin.model)
    (twin.model / "processor_config.json").write_text(json.dumps(options))
    tiny = TinyVision(twin.model, twin.adapters, processor)
    tiny.judge = HostedVisionJudge(tiny, placeholder)
    targets = [name for name in linear_modules(tiny.judge.model(None)) if "language_model" in name]
    save_twin_adapter(tiny, "text", target_modules=targets)
    return tiny
