"""LoRA, with its variants rsLoRA and DoRA, as PEFT and mlx-lm save it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Self

import torch
from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr

from loraplex.adapters.peft.keys import ADAPTER_NAME, SavedTensors
from loraplex.adapters.peft.methods.interface import Method, Target
from loraplex.adapters.peft.methods.residuals import taken_from_base
from loraplex.adapters.peft.options import MERGE, OBJECT, STRINGS, Options
from loraplex.adapters.peft.patterns import Pattern, look_up
from loraplex.kernels.tiling import LoraWeights
from loraplex.layers.modules import AnyModule
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.validation import Rule

MAX_RANK = 8192
_Rank = Annotated[StrictInt, Field(ge=1, le=MAX_RANK)]
_Number = Annotated[StrictFloat, Field(gt=-1e30, lt=1e30)]
RANK, NUMBER = Rule(_Rank, f"a whole number from 1 to {MAX_RANK}"), Rule(_Number, "a number")
RANK_PATTERN = Rule(dict[Pattern, _Rank], "patterns with ranks")
ALPHA_PATTERN = Rule(dict[Pattern, _Number], "patterns with alphas")
_INIT = Rule(StrictStr | StrictBool, "a name")

_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
_CONVERTIBLE_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")
# Rows of a base matrix that are widened to fp32 at a time.
_DORA_ROWS = 1024


@dataclass(frozen=True)
class Lora(Method):
    KEY_ENDINGS = (
        (rf"lora_A{ADAPTER_NAME}\.weight|lora_embedding_A{ADAPTER_NAME}", "A"),
        (rf"lora_B{ADAPTER_NAME}\.weight|lora_embedding_B{ADAPTER_NAME}", "B"),
        (rf"lora_B{ADAPTER_NAME}\.bias", "B's bias"),
        (rf"lora_magnitude_vector{ADAPTER_NAME}(\.weight)?|m", "magnitude"),
        (r"lora_a", "mlx A"),
        (r"lora_b", "mlx B"),
    )
    GAIN_NAME = "uses DoRA"
    ADAPTS_TABLES = True

    rank: int
    alpha: float
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    rslora: bool = False
    dora: bool = False
    has_bias: bool = False
    is_mlx: bool = False
    init: str | None = None  # one that took its first matrices out of the base's

    @classmethod
    def from_options(cls, options: Options) -> Self:
        init = _read_initialisation(options)
        if options.raw.get("lora_alpha", 0) is None:  # no tensor's shape would show a wrong guess
            raise InvalidArgumentError(
                "its lora_alpha is null. Set it to the value used in training"
            )
        lora = cls(
            rank=options.take("r", RANK, 8),
            alpha=options.take("lora_alpha", NUMBER, 8),
            rank_pattern=options.take("rank_pattern", RANK_PATTERN, {}),
            alpha_pattern=options.take("alpha_pattern", ALPHA_PATTERN, {}),
            rslora=options.flag("use_rslora"),
            dora=options.flag("use_dora"),
            has_bias=options.flag("lora_bias"),
            init=init,
        )
        if lora.dora and (lora.has_bias or options.raw.get("alora_invocation_tokens")):
            raise InvalidArgumentError(
                "it sets use_dora with lora_bias or alora_invocation_tokens, which PEFT refuses "
                "too. Restore the config that it was trained with"
            )
        return lora

    @classmethod
    def from_mlx_options(cls, options: Options) -> Self:
        """The rest of mlx-lm's file is the settings of the training run."""
        lora = Options(options.take("lora_parameters", OBJECT, {}))
        kind = options.text("fine_tune_type", "lora")
        if kind not in ("lora", "dora"):
            raise InvalidArgumentError(f"its fine_tune_type is {shown(kind)}, not a LoRA. {MERGE}")
        rank, scale = lora.take("rank", RANK, 8), lora.take("scale", NUMBER, 20.0)
        if (alpha := lora.take("alpha", NUMBER, rank)) != rank:
            options.warnings.append(
                f"it is served with scale {scale:g} and its alpha is ignored, as in mlx-lm today. "
                f"If an early mlx-lm trained it, set scale to {scale * alpha / rank:g} and drop "
                "alpha"
            )
        lora.take("dropout", NUMBER)
        lora.take("keys", STRINGS)
        if unknown := lora.left_on():
            raise InvalidArgumentError(
                f"lora_parameters sets {lora.spell(unknown)}: not implemented. {MERGE}"
            )
        return cls(rank, scale * rank, dora=kind == "dora" or options.flag("use_dora"), is_mlx=True)

    @property
    def ranks(self) -> list[int]:
        return sorted({self.rank, *self.rank_pattern.values()})

    def take_delta(self, target: Target) -> LoraWeights:
        """As in PEFT, a tied head's scale is that of its own rank and alpha."""
        saved, module = target.saved, target.module
        own_rank, scale = self._rank_and_scale(target.name)
        a = saved.require(module, "A", target.tied_rank or own_rank, target.columns)
        b = saved.require(module, "B", target.rows, target.tied_rank or own_rank)
        has_bias = self.has_bias and module.kind != "embedding"
        bias = saved.require(module, "B's bias", target.rows) if has_bias else None
        if self.init and module.kind != "embedding":
            first_a, first_b = taken_from_base(self.init, target, own_rank, scale)
            a, b = torch.cat([a.float(), first_a]), torch.cat([b.float(), -first_b], 1)
        return LoraWeights(a, b, scale, bias)

    def take_stacked_deltas(
        self, saved: SavedTensors, holder: AnyModule, parameter: str, shape: tuple[int, ...]
    ) -> list[LoraWeights]:
        if self.init:
            raise InvalidArgumentError(f"{self.init} is not implemented for {parameter}. {MERGE}")
        if self.dora or self.has_bias:
            raise InvalidArgumentError(
                f"it sets use_dora or lora_bias on the parameter {parameter}, which PEFT refuses "
                "too. Train it without that option"
            )
        (count, out_features, in_features), (rank, scale) = shape, self._rank_and_scale(parameter)
        a = saved.require(holder, "A", count * rank, in_features).unflatten(0, (count, rank))
        b = saved.require(holder, "B", out_features, rank * count).unflatten(1, (rank, count))
        return [LoraWeights(*pair, scale) for pair in zip(a, b.permute(2, 0, 1), strict=True)]

    def take_gain(
        self,
        saved: SavedTensors,
        module: AnyModule,
        delta: LoraWeights | None,
        base: Callable[[], torch.Tensor],
    ) -> torch.Tensor | None:
        """DoRA's: each output's magnitude over the length of its row in W + scale * B A."""
        if not self.dora or delta is None:
            return None
        magnitude = saved.require(module, "magnitude", len(delta.b))
        if self.is_mlx and module.kind == "embedding":
            raise InvalidArgumentError("mlx-lm's DoRA on the embedding is not implemented")
        a = delta.a.float()
        blocks = zip(base().split(_DORA_ROWS), delta.b.split(_DORA_ROWS), strict=True)
        lengths = [(w.float() + delta.scale * (b.float() @ a)).norm(dim=1) for w, b in blocks]
        return magnitude.float() / torch.cat(lengths)

    def tied_delta(self, embedding: LoraWeights, head_name: str) -> LoraWeights:
        _, scale = self._rank_and_scale(head_name)
        return replace(super().tied_delta(embedding, head_name), scale=scale)

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = look_up(self.rank_pattern, module, self.rank)
        alpha = look_up(self.alpha_pattern, module, self.alpha)
        return rank, alpha / (math.sqrt(rank) if self.rslora else rank)


def _read_initialisation(options: Options) -> str | None:
    """Returns one that changed the base's weights in a way that can be repeated. Refuses others."""
    init = options.take("init_lora_weights", _INIT, True)
    name = init.lower() if isinstance(init, str) else init
    if name in _PLAIN_INITS:
        return None
    if name in ("pissa", "olora"):
        if options.raw.get("alora_invocation_tokens"):
            raise InvalidArgumentError(f"it is an activated LoRA on {name}'s base. {MERGE}")
        return name
    if name.startswith(_CONVERTIBLE_INITS):
        cause = (
            "so it was trained on altered base weights that cannot be made again. "
            "To convert it, save it with "
            f"path_initial_model_for_weight_conversion. Or: {MERGE.lower()}"
        )
    elif name == "loftq":
        cause = f"so it was trained on altered base weights. {MERGE}"
    else:
        cause = (
            "which is unknown and may have altered the base weights. "
            f"If it did not, set it to true. If it did: {MERGE.lower()}"
        )
    raise InvalidArgumentError(f"its init_lora_weights is {shown(init)}, {cause}")
