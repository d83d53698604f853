"""RoPE's frequencies, from a transformers config."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from loraplex.layers.rope import Rope
from loraplex.runtime.errors import InvalidArgumentError

# "dynamic" changes with a sequence's length, which outdates the keys in the cache.
_SCALED = ("linear", "llama3", "yarn", "longrope")


def read_rope(config: Any, head_dim: int, layer_type: str | None = None) -> Rope:
    """Where the config has a RoPE for each type of layer, the default is the first layer's."""
    parameters = config.rope_parameters
    if "rope_type" not in parameters:
        layer_type = layer_type or config.layer_types[0]
        parameters = parameters[layer_type]
    kind = parameters["rope_type"]
    if parameters.get("partial_rotary_factor") not in (None, 1):
        raise InvalidArgumentError("the model's partial_rotary_factor is not implemented")
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return Rope(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()))
    if kind not in _SCALED or (kind == "longrope" and config.model_type != "phi3"):
        raise InvalidArgumentError(
            f"the model's rope_scaling (rope_parameters) has the rope_type {kind!r}, which is not "
            "implemented. Loraplex has linear, llama3 and yarn, and longrope for Phi-3"
        )
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()), float(magnitude))


def context_length(config: Any) -> int:
    parameters, length = config.rope_parameters, config.max_position_embeddings
    if parameters.get("rope_type") == "longrope":
        # Past this length it switches to other frequencies, for the keys in the cache as well.
        return parameters["original_max_position_embeddings"]
    if parameters.get("rope_type") == "yarn" and parameters.get("factor"):
        # Qwen's instructions add YaRN and leave max_position_embeddings at the unscaled length.
        scaled = parameters["factor"] * parameters["original_max_position_embeddings"]
        return max(length, int(scaled))
    return length
