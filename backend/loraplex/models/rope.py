"""RoPE's frequencies, from a transformers config."""

from typing import Any

from loraplex.errors import InvalidArgumentError
from loraplex.models.config import Rope

# "dynamic" and "longrope" change with a sequence's length, which outdates the keys in the cache.
_SCALED = ("linear", "llama3", "yarn")


def read_rope(config: Any, head_dim: int) -> Rope:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters
    kind = parameters.get("rope_type")
    if parameters.get("partial_rotary_factor") not in (None, 1):
        raise InvalidArgumentError("the model's partial_rotary_factor is not implemented")
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return Rope(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()), 1.0)
    if kind not in _SCALED:
        raise InvalidArgumentError(
            f"the model's rope_scaling (rope_parameters) has the rope_type {kind!r}, which is not "
            f"implemented. Loraplex has {', '.join(_SCALED)}"
        )
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    return Rope(tuple(frequencies.tolist()), float(magnitude))


def context_length(config: Any) -> int:
    parameters, length = config.rope_parameters, config.max_position_embeddings
    if parameters.get("rope_type") == "yarn" and parameters.get("factor"):
        # Qwen's instructions add YaRN and leave max_position_embeddings at the unscaled length.
        return max(
            length, int(parameters["factor"] * parameters["original_max_position_embeddings"])
        )
    return length
