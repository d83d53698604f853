"""Reads the options of adapter_config.json that all methods share, and applies them as in PEFT."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import AfterValidator, Field, StrictInt, StrictStr

from loraplex.adapters.peft.kinds import read_method, read_task
from loraplex.adapters.peft.methods.interface import Method
from loraplex.adapters.peft.methods.lora import Lora
from loraplex.adapters.peft.methods.vectors import TrainableTokens
from loraplex.adapters.peft.options import STRINGS, Options
from loraplex.adapters.peft.patterns import Pattern, matches, search
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.validation import ListOf, Rule

_TIED = ("embed_tokens", "lm_head")


def _distinct(token_ids: list[int]) -> list[int]:
    if len(set(token_ids)) < len(token_ids):
        raise ValueError(token_ids)
    return token_ids


_Index = Annotated[StrictInt, Field(ge=0, lt=2**31)]
_DistinctIds = Annotated[ListOf[_Index], AfterValidator(_distinct)]
_MODULES = Rule(Pattern | ListOf[StrictStr], "names or a pattern")
_LAYERS = Rule(_Index | ListOf[_Index], "layer numbers")
_PATTERNS = Rule(Pattern | ListOf[Pattern], "patterns")
_TOKENS = Rule(ListOf[_Index], "token ids")
_TRAINED_TOKENS = Rule(_DistinctIds | dict[str, _DistinctIds], "distinct token ids")


@dataclass(frozen=True)
class AdapterConfig:
    method: Method
    target_modules: str | list[str] | None = None  # a pattern, name endings, or PEFT's default
    exclude_modules: str | list[str] | None = None
    target_parameters: list[str] = field(default_factory=list)
    layers: list[int] | None = None
    layers_pattern: list[str] = field(default_factory=list)
    modules_to_save: list[str] = field(default_factory=list)
    trainable_tokens: Mapping[str, list[int]] = field(default_factory=dict)  # "" is the embedding
    ties_weights: bool = False
    invocation: tuple[int, ...] = ()
    is_dormant: bool = False  # an activated LoRA that no prompt activates
    base_model: str | None = None
    task: str | None = None  # PEFT's name for it
    is_mlx: bool = False  # then the tensors alone say which modules are targets
    warnings: tuple[str, ...] = ()

    def targets(self, module: str, defaults: tuple[str, ...]) -> bool:
        """PEFT's rule for whether a module is a target."""
        if not self.method.HAS_TARGETS:
            return False
        if matches(self.exclude_modules, module) or self.saves(module):
            return False
        targets = self.target_modules or ([] if self.target_parameters else list(defaults))
        if isinstance(targets, str):
            is_linear = not module.endswith(("lm_head", "embed_tokens", "wte", "word_embeddings"))
            return is_linear if targets.lower() == "all-linear" else matches(targets, module)
        if module in targets or not self.layers:
            return matches(targets, module)
        kinds = "|".join(self.layers_pattern) or "[^.]*"
        index = search("search", rf"(?:^|\.)(?:{kinds})\.(?P<index>\d+)\.", module)
        return matches(targets, module) and bool(index and int(index["index"]) in self.layers)

    def targets_parameter(self, name: str) -> bool:
        return matches(self.target_parameters, name)

    def saves(self, module: str) -> bool:
        return any(f".{name}." in f".{module}." for name in self.modules_to_save)

    @property
    def ties_saved(self) -> bool:
        """Whether a tied head follows a saved embedding. PEFT goes by these two names alone."""
        return self.ties_weights and any(
            n.rpartition(".")[2] in _TIED for n in self.modules_to_save
        )

    @property
    def ties_lora(self) -> bool:
        """Whether a tied head shares the embedding's LoRA."""
        names = self.target_modules or []
        ends = names if isinstance(names, str) else [name.rpartition(".")[2] for name in names]
        return self.ties_weights and not self.ties_saved and any(matches(ends, n) for n in _TIED)


def parse_config(raw: Mapping[str, Any]) -> AdapterConfig:
    options = Options(raw)
    if "peft_type" not in raw and "lora_parameters" in raw:
        lora, base = Lora.from_mlx_options(options), options.text("model")
        return AdapterConfig(lora, base_model=base, is_mlx=True, warnings=tuple(options.warnings))
    method, task = read_method(options), read_task(options)
    layers = options.take("layers_to_transform", _LAYERS)
    patterns = options.take("layers_pattern", _PATTERNS) or []
    tokens = options.take("trainable_token_indices", _TRAINED_TOKENS) or {}
    if isinstance(method, TrainableTokens):
        names = options.take("target_modules", _MODULES) or [""]
        listed = options.take("token_indices", _TRAINED_TOKENS, [])
        tokens = dict.fromkeys([names] if isinstance(names, str) else names, listed)
    invocation = options.take("alora_invocation_tokens", _TOKENS)
    # Only PEFT's class for this task looks for the invocation.
    if is_dormant := bool(invocation) and task != "CAUSAL_LM":
        options.warnings.append(
            f"it is an activated LoRA whose task_type is {shown(task)}, so its deltas are never "
            'applied, as in PEFT. Set task_type to "CAUSAL_LM"'
        )
    if options.text("invocation_string") and not invocation:
        raise InvalidArgumentError(
            "it sets invocation_string, so it is an activated LoRA from before PEFT had those. "
            "Put that string's token ids in alora_invocation_tokens"
        )
    if (revision := options.text("revision")) not in (None, "", "main"):
        options.warnings.append(f"it was trained on revision {shown(revision)} of its base model")
    config = AdapterConfig(
        method,
        target_modules=options.take("target_modules", _MODULES),
        exclude_modules=options.take("exclude_modules", _MODULES),
        target_parameters=options.take("target_parameters", STRINGS, []),
        layers=[layers] if isinstance(layers, int) else layers,
        layers_pattern=[patterns] if isinstance(patterns, str) else patterns,
        modules_to_save=options.take("modules_to_save", STRINGS, []),
        trainable_tokens=tokens if isinstance(tokens, dict) else {"": tokens},
        ties_weights=options.flag("ensure_weight_tying"),
        invocation=tuple(invocation or ()),
        is_dormant=is_dormant,
        base_model=options.text("base_model_name_or_path"),
        task=task,
    )
    options.drop_the_rest()
    if config.layers and isinstance(config.target_modules, str):
        raise InvalidArgumentError(
            "it sets layers_to_transform beside a pattern in target_modules, which PEFT refuses "
            "too. List the modules' names, or put the layers in the pattern"
        )
    return replace(config, warnings=tuple(options.warnings))
