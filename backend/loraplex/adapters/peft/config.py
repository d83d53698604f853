"""Reads the options of adapter_config.json that are obeyed, and applies them as PEFT does."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import regex

from loraplex.adapters.peft.kinds import check_initialisation, check_method, read_task
from loraplex.adapters.peft.options import MERGE, Options
from loraplex.runtime.errors import InvalidArgumentError, shown

_TIED = ("embed_tokens", "lm_head")
MAX_RANK = 8192
_RANKS = f"a whole number from 1 to {MAX_RANK}"
_PATTERN_SECONDS = 2
_PLAIN = re.compile(r"[\w.]+")


@dataclass(frozen=True)
class AdapterConfig:
    rank: int
    alpha: float
    target_modules: str | list[str] | None = None  # a pattern, name endings, or PEFT's default
    exclude_modules: str | list[str] | None = None
    layers: list[int] | None = None
    layers_pattern: list[str] = field(default_factory=list)
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    rslora: bool = False
    dora: bool = False
    lora_bias: bool = False
    modules_to_save: list[str] = field(default_factory=list)
    trainable_tokens: Mapping[str, list[int]] = field(default_factory=dict)  # "" is the embedding
    ties_weights: bool = False
    invocation: tuple[int, ...] = ()
    is_dormant: bool = False  # an activated LoRA that no prompt activates
    base_model: str | None = None
    is_mlx: bool = False  # then the tensors alone say which modules are targets
    warnings: tuple[str, ...] = ()

    def targets(self, module: str, defaults: tuple[str, ...]) -> bool:
        """PEFT's rule for whether a module gets a LoRA."""
        if _matches(self.exclude_modules, module) or self.saves(module):
            return False
        targets = self.target_modules or list(defaults)
        if isinstance(targets, str):
            is_linear = not module.endswith(("lm_head", "embed_tokens", "wte"))
            return is_linear if targets.lower() == "all-linear" else _matches(targets, module)
        if module in targets or not self.layers:
            return _matches(targets, module)
        kinds = "|".join(self.layers_pattern) or "[^.]*"
        index = _search("search", rf"(?:^|\.)(?:{kinds})\.(?P<index>\d+)\.", module)
        return _matches(targets, module) and bool(index and int(index["index"]) in self.layers)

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
        return self.ties_weights and not self.ties_saved and any(_matches(ends, n) for n in _TIED)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = _look_up(self.rank_pattern, module, self.rank)
        alpha = _look_up(self.alpha_pattern, module, self.alpha)
        return rank, alpha / (math.sqrt(rank) if self.rslora else rank)


def parse_config(raw: Mapping[str, Any]) -> AdapterConfig:
    options = Options(raw)
    if "peft_type" not in raw and "lora_parameters" in raw:
        return _parse_mlx(options)
    check_method(options)
    task = read_task(options)
    check_initialisation(options)
    if raw.get("lora_alpha", 0) is None:  # no tensor's shape would show a wrong guess
        raise InvalidArgumentError("its lora_alpha is null. Set it to the value used in training")
    layers = options.take("layers_to_transform", _one_or_list(_is_index), "layer numbers")
    patterns = options.take("layers_pattern", _one_or_list(_is_pattern), "patterns") or []
    tokens = options.take("trainable_token_indices", _are_token_lists, "distinct token ids") or {}
    invocation = options.take("alora_invocation_tokens", _list_of(_is_index), "token ids")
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
        rank=options.take("r", _is_rank, _RANKS, 8),
        alpha=options.take("lora_alpha", _is_number, "a number", 8),
        target_modules=options.take("target_modules", _are_names, "names or a pattern"),
        exclude_modules=options.take("exclude_modules", _are_names, "names or a pattern"),
        layers=[layers] if isinstance(layers, int) else layers,
        layers_pattern=[patterns] if isinstance(patterns, str) else patterns,
        rank_pattern=options.take("rank_pattern", _map_of(_is_rank), "patterns with ranks", {}),
        alpha_pattern=options.take(
            "alpha_pattern", _map_of(_is_number), "patterns with alphas", {}
        ),
        rslora=options.flag("use_rslora"),
        dora=options.flag("use_dora"),
        lora_bias=options.flag("lora_bias"),
        modules_to_save=options.take("modules_to_save", _list_of(_is_text), "module names", []),
        trainable_tokens=tokens if isinstance(tokens, dict) else {"": tokens},
        ties_weights=options.flag("ensure_weight_tying"),
        invocation=tuple(invocation or ()),
        is_dormant=is_dormant,
        base_model=options.text("base_model_name_or_path"),
    )
    options.drop_the_rest()
    if config.layers and isinstance(config.target_modules, str):
        raise InvalidArgumentError(
            "it sets layers_to_transform beside a pattern in target_modules, which PEFT refuses "
            "too. List the modules' names, or put the layers in the pattern"
        )
    if config.dora and (config.lora_bias or config.invocation):
        raise InvalidArgumentError(
            "it sets use_dora with lora_bias or alora_invocation_tokens, which PEFT refuses too. "
            "Restore the config that it was trained with"
        )
    return replace(config, warnings=tuple(options.warnings))


def _parse_mlx(options: Options) -> AdapterConfig:
    """The rest of mlx-lm's file is the settings of the training run."""
    lora = Options(options.take("lora_parameters", lambda x: isinstance(x, dict), "an object", {}))
    kind = options.text("fine_tune_type", "lora")
    if kind not in ("lora", "dora"):
        raise InvalidArgumentError(f"its fine_tune_type is {shown(kind)}, not a LoRA. {MERGE}")
    rank = lora.take("rank", _is_rank, _RANKS, 8)
    scale = lora.take("scale", _is_number, "a number", 20.0)
    warnings = []
    if (alpha := lora.take("alpha", _is_number, "a number", rank)) != rank:
        warnings.append(
            f"it is served with scale {scale:g} and its alpha is ignored, as in mlx-lm today. "
            f"If an early mlx-lm trained it, set scale to {scale * alpha / rank:g} and drop alpha"
        )
    lora.take("dropout", _is_number, "a number")
    lora.take("keys", _list_of(_is_text), "module names")
    if unknown := lora.left_on():
        raise InvalidArgumentError(
            f"lora_parameters sets {lora.spell(unknown)}: not implemented. {MERGE}"
        )
    return AdapterConfig(
        rank,
        scale * rank,
        dora=kind == "dora" or options.flag("use_dora"),
        base_model=options.text("model"),
        is_mlx=True,
        warnings=tuple(warnings),
    )


def _matches(names: str | list[str] | None, module: str) -> bool:
    if not names:
        return False
    if isinstance(names, str):
        return _search("fullmatch", names, module) is not None
    return module in names or module.endswith(_endings(*names))


@lru_cache(64)
def _endings(*names: str) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names)


def _look_up(patterns: Mapping[str, Any], module: str, default: Any) -> Any:
    """The first pattern that matches the end of the name wins."""
    for pattern, value in patterns.items():
        # Trainers list every module by its plain name, which needs no regex to rule out.
        if _PLAIN.fullmatch(pattern) and pattern.rpartition(".")[2] not in module:
            continue
        if _search("match", rf"(.*\.)?({pattern})$", module):
            return value
    return default


def _search(how: str, pattern: str, module: str) -> Any:
    """Not by `re`, which would hold the GIL for as long as a bad pattern backtracks."""
    try:
        return getattr(regex, how)(pattern, module, timeout=_PATTERN_SECONDS, concurrent=True)
    except (TimeoutError, regex.error):
        raise InvalidArgumentError(
            f"the pattern {shown(pattern)} in its config takes too long to match. Simplify it"
        ) from None


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_index(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _is_rank(value: Any) -> bool:
    return _is_index(value) and 0 < value <= MAX_RANK


def _is_pattern(value: Any) -> bool:
    try:
        return isinstance(re.compile(value).pattern, str)
    except (re.error, TypeError, OverflowError, RecursionError):
        return False


def _are_names(value: Any) -> bool:
    return _is_pattern(value) or _list_of(_is_text)(value)


def _are_token_lists(value: Any) -> bool:
    lists = value.values() if isinstance(value, dict) else [value]
    return all(_list_of(_is_index)(ids) and len(set(ids)) == len(ids) for ids in lists)


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _one_or_list(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: check(value) or _list_of(check)(value)


def _map_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, dict) and all(_is_pattern(k) and check(x[k]) for k in x)
