"""The multimodal types whose language model is hosted, and how each one reads a picture."""

from typing import Literal, NamedTuple


class VisionFamily(NamedTuple):
    processor: str  # transformers' class
    image_processor: str
    parts: tuple[str, ...]  # the modules of the tower and its connector
    # The text on each side of a placeholder: what a chat template writes there, or else what the
    # processor adds. The latter is tokenised with the prompt, since it may merge with its text.
    marks: tuple[str, str] = ("", "")
    margin: str = ""
    has_coordinates: bool = False  # a picture's tokens have positions on three axes
    # The layers in which a picture's tokens see each other.
    bidirectional: Literal["all", "sliding", "none"] = "none"
    types_argument: str = ""  # by which the model is told which tokens are a picture's


_QWEN = VisionFamily(
    "Qwen3VLProcessor",
    "Qwen2VLImageProcessor",
    ("visual",),
    marks=("<|vision_start|>", "<|vision_end|>"),
    has_coordinates=True,
    types_argument="mm_token_type_ids",
)
HOSTED_VISION_FAMILIES = {
    "gemma3": VisionFamily(
        "Gemma3Processor",
        "Gemma3ImageProcessor",
        ("vision_tower", "multi_modal_projector"),
        margin="\n\n",
        bidirectional="all",
        types_argument="token_type_ids",
    ),
    "gemma4": VisionFamily(
        "Gemma4Processor",
        "Gemma4ImageProcessor",
        ("vision_tower", "embed_vision"),
        bidirectional="sliding",  # if its config turns that on
        types_argument="mm_token_type_ids",
    ),
    "mistral3": VisionFamily(
        "PixtralProcessor", "PixtralImageProcessor", ("vision_tower", "multi_modal_projector")
    ),
    "qwen2_vl": _QWEN._replace(processor="Qwen2VLProcessor"),
    "qwen2_5_vl": _QWEN._replace(processor="Qwen2_5_VLProcessor"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
}
