"""Methods that train vectors: gains, shifts, norms, and single rows of the embedding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import StrictStr

from loraplex.adapters.peft.keys import ADAPTER_NAME, SavedTensors
from loraplex.adapters.peft.methods.interface import Method, Target, endings
from loraplex.adapters.peft.options import Options
from loraplex.adapters.peft.patterns import Pattern, matches
from loraplex.kernels.tiling import LoraWeights
from loraplex.layers.modules import AnyModule
from loraplex.runtime.validation import ListOf, Rule


@dataclass(frozen=True)
class Ia3(Method):
    """It scales a module's outputs or, if that is a feed-forward module, its inputs."""

    KEY_ENDINGS = endings("ia3_l")
    IGNORED = ("init_ia3_weights",)
    GAIN_COVERS_BIAS = True
    GAIN_NAME = "uses IA3"

    feed_forward: str | list[str]

    @classmethod
    def from_options(cls, options: Options) -> Self:
        rule = Rule(Pattern | ListOf[StrictStr], "names or a pattern")
        return cls(options.take("feedforward_modules", rule, []))

    def take_gain(
        self,
        saved: SavedTensors,
        module: AnyModule,
        delta: LoraWeights | None,
        base: Callable[[], torch.Tensor],
    ) -> torch.Tensor | None:
        if self._scales_inputs(saved.name(module)):
            return None
        return saved.require(module, "ia3_l", module.out_features, 1).float().flatten()

    def take_input_gain(self, target: Target) -> torch.Tensor | None:
        return (
            target.take("ia3_l", 1, target.columns)[0] if self._scales_inputs(target.name) else None
        )

    def _scales_inputs(self, name: str) -> bool:
        own = self.feed_forward  # PEFT looks for no dot before these endings
        return matches(own, name) if isinstance(own, str) else name.endswith(tuple(own))


class Beft(Method):
    KEY_ENDINGS = endings("beft_bias")

    def take_shift(self, target: Target) -> torch.Tensor:
        return target.take("beft_bias", 1, target.rows)[0]


class NormTuning(Method):
    """It saves copies of the norms, as modules_to_save does."""

    KEY_ENDINGS = tuple(
        (rf"ln_tuning_layers{ADAPTER_NAME}\.{part}", f"own {part}") for part in ("weight", "bias")
    )
    HAS_TARGETS = False


class TrainableTokens(Method):
    """`AdapterConfig` reads its tokens, as it does LoRA's trainable_token_indices."""

    HAS_TARGETS = False
