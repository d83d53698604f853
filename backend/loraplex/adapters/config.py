"""Reads adapter_config.json. Every option is honoured, known to be harmless, or refused by name."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loraplex.errors import InvalidArgumentError, shown

CONFIG_FILE = "adapter_config.json"

_READ = {"peft_type", "task_type", "r", "lora_alpha", "target_modules", "init_lora_weights"}
# These matter only in training, or only beside an option that is refused.
_HARMLESS = {
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "fan_in_fan_out",  # PEFT corrects it to suit each module
    "inference_mode",
    "layers_pattern",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
}
# The others subtract the adapter's starting point from the base weights.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class AdapterConfig:
    rank: int
    alpha: float
    target_modules: str | tuple[str, ...] | None  # a pattern, name endings, or PEFT's default

    def targets(self, module: str) -> bool:
        """PEFT's rule for whether a module gets a LoRA."""
        if self.target_modules == "all-linear":
            return True
        if isinstance(self.target_modules, str):
            return re.fullmatch(self.target_modules, module) is not None
        endings = self.target_modules or ("q_proj", "v_proj")
        return any(module == ending or module.endswith(f".{ending}") for ending in endings)


def parse_config(raw: Mapping[str, Any]) -> AdapterConfig:
    if "peft_type" not in raw:
        raise InvalidArgumentError(f"{CONFIG_FILE} has no peft_type, so PEFT did not write it")
    if raw["peft_type"] != "LORA":
        raise InvalidArgumentError(f"its peft_type is {shown(raw['peft_type'])}, not 'LORA'")
    if raw.get("task_type") not in (None, "CAUSAL_LM"):
        raise InvalidArgumentError(f"its task_type is {shown(raw['task_type'])}, not 'CAUSAL_LM'")
    refused = [
        option
        for option, value in raw.items()
        if option not in _READ | _HARMLESS and not _is_off(option, value)
    ]
    if raw.get("init_lora_weights") not in _PLAIN_INITS:
        refused.append("init_lora_weights")
    if refused:
        options = ", ".join(f"{option}={shown(raw[option])}" for option in refused)
        raise InvalidArgumentError(f"it sets {options}, and only plain LoRA is supported")

    rank, alpha, targets = raw.get("r", 8), raw.get("lora_alpha", 8), raw.get("target_modules")
    if type(rank) is not int or rank < 1:
        raise InvalidArgumentError(f"r must be a whole number above 0, not {shown(rank)}")
    if type(alpha) not in (int, float) or not math.isfinite(alpha):
        raise InvalidArgumentError(f"lora_alpha must be a number, not {shown(alpha)}")
    if isinstance(targets, list) and all(isinstance(target, str) for target in targets):
        targets = tuple(targets)
    elif targets is not None:
        try:
            re.compile(targets)
        except (re.error, TypeError):
            raise InvalidArgumentError(
                f"target_modules must be a list of names or a pattern, not {shown(targets)}"
            ) from None
    return AdapterConfig(rank, alpha, targets)


def _is_off(option: str, value: Any) -> bool:
    # Not `value in (...)`: 0 equals False, and layers_to_transform=0 means the first layer.
    return (
        value is None or value is False or value in ([], {}) or (option, value) == ("bias", "none")
    )
