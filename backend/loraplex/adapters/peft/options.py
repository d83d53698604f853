"""Classes the keys of adapter_config.json: obeyed, known to change nothing, or refused by name."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import StrictStr

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.validation import ListOf, Rule

MERGE = "Merge it into the base model and serve that"

OBJECT = Rule(dict[str, Any], "an object")
STRINGS = Rule(ListOf[StrictStr], "module names")
_TEXT, _FLAG = Rule(StrictStr, "a string"), Rule(Literal[True, False], "true or false")

# The newest PEFT whose options are all classed. A test compares them with the installed one's.
CLASSED_PEFT = (0, 22)
# These matter only in training, only beside an option that is refused, or not once it is saved.
HARMLESS = {
    "astra_config",
    "bias",  # the trained biases are in the weights file
    "corda_config",
    "eva_config",
    "fan_in_fan_out",  # PEFT corrects it to suit each module
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "merge_weights",  # of early PEFT
    "monteclora_config",  # adds noise in training only
    "qalora_group_size",
    "runtime_config",
    "velora_config",  # changes only the backward pass
}
# These change the maths, and are not implemented.
REFUSED = {
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "use_bdlora",
    "use_qalora",
}
# What trainers and people note in the file about the training run.
_NOTE = re.compile(
    r"^_|^use_cache$|(^|_)(unsloth|axolotl|swift|llamafactory|torchtune|wandb|lorap|loraplus"
    r"|train(ed|er|ing)?|datasets?|epochs?|learning|lr|optim(izer)?|seed|checkpointing|reentrant"
    r"|flash|fp16|bf16|[48]bit|bnb|quantization|author|comments?|description|notes?)(_|$)"
)
# How PEFT and its forks name a variant, or a change of scale.
_SWITCH = re.compile(r"(^|_)(use|enable)_|_config$")
_SCALE = re.compile(r"(^|_)(scale|scaling|multiplier)(_|$)")


class Options:
    """Hands out each option once, so that what nobody took is known. Null means unset."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.raw = raw
        self._left = {name: value for name, value in raw.items() if value is not None}
        self.warnings: list[str] = []

    def take(self, name: str, rule: Rule, default: Any = None) -> Any:
        if name not in self._left:
            return default
        try:
            return rule(name, self._left.pop(name))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{error}. Correct adapter_config.json") from None

    def text(self, name: str, default: str | None = None) -> Any:
        return self.take(name, _TEXT, default)

    def flag(self, name: str) -> bool:
        return bool(self.take(name, _FLAG, False))

    def ignore(self, *names: str) -> None:
        for name in names:
            self._left.pop(name, None)

    def left_on(self) -> list[str]:
        return [name for name in self._left if name not in HARMLESS and _is_on(self._left[name])]

    def spell(self, names: list[str]) -> str:
        listed = ", ".join(f"{shown(name)[1:-1]}={shown(self.raw[name])}" for name in names[:5])
        return listed + f" and {len(names) - 5} more" * (len(names) > 5)

    def drop_the_rest(self) -> None:
        """As PEFT drops the keys that it does not know, unless one may change the maths."""
        version = str(self._left.pop("peft_version", ""))
        names = self.left_on()
        if refused := [name for name in names if name in REFUSED]:
            raise InvalidArgumentError(
                f"it sets {self.spell(refused)}, which is not implemented. {MERGE}"
            )
        # A variant's settings are saved with their defaults, even when the variant is off.
        off = [name for name in self.raw if _SWITCH.search(name) and not _is_on(self.raw[name])]
        idle = {_SWITCH.sub("", name) for name in off} - {"lora"}
        unknown = [n for n in names if not _NOTE.search(n) and n.partition("_")[0] not in idle]
        is_newer = tuple(map(int, re.findall(r"\d{1,9}", version)[:2])) > CLASSED_PEFT
        doubtful = [n for n in unknown if is_newer or _SWITCH.search(n) or _SCALE.search(n)]
        if doubtful:
            origin = (
                f"PEFT {version[:20]} is newer than Loraplex knows, so it" if is_newer else "It"
            )
            raise InvalidArgumentError(
                f"it sets {self.spell(doubtful)}, which is unknown. {origin} may change the maths. "
                "If it mattered only in training, delete it from adapter_config.json. "
                f"If not: {MERGE.lower()}"
            )
        if unknown:
            self.warnings.append(f"its unknown {self.spell(unknown)} is ignored, as in PEFT")


def _is_on(value: Any) -> bool:
    # Not `value in (False, ...)`, since 0 equals False and may well mean something.
    return value is not None and value is not False and value not in ([], {}, "")
