"""Methods whose delta is a product of their own tensors, which is one LoRA once multiplied out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import StrictBool

from loraplex.adapters.peft.methods.interface import Method, Target, endings
from loraplex.adapters.peft.methods.lora import ALPHA_PATTERN, MAX_RANK, NUMBER, RANK, RANK_PATTERN
from loraplex.adapters.peft.options import MERGE, Options
from loraplex.adapters.peft.patterns import look_up
from loraplex.kernels.tiling import LoraWeights
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.validation import Rule


@dataclass(frozen=True)
class AdaLora(Method):
    """Pruning drops ranks from its tensors, and leaves the scale as it began."""

    KEY_ENDINGS = endings("lora_A", "lora_B", "lora_E")
    IGNORED = (
        *("r", "target_r", "tinit", "tfinal", "deltaT", "beta1", "beta2", "orth_reg_weight"),
        *("total_step", "rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights"),
    )

    first_rank: int
    alpha: float

    @classmethod
    def from_options(cls, options: Options) -> Self:
        if (alpha := options.take("lora_alpha", NUMBER, 8)) <= 0:
            raise InvalidArgumentError(f"its lora_alpha is not above 0: not implemented. {MERGE}")
        return cls(options.take("init_r", RANK, 12), alpha)

    @property
    def ranks(self) -> list[int]:
        return [self.first_rank]

    def take_delta(self, target: Target) -> LoraWeights | None:
        sizes = target.take("lora_E", None, 1)
        a = target.take("lora_A", len(sizes), target.columns) * sizes
        b = target.take("lora_B", target.rows, len(sizes))
        return LoraWeights(a, b, self.alpha / (self.first_rank + 1e-5)) if len(a) else None


@dataclass(frozen=True)
class LoHa(Method):
    """The product, element by element, of two matrices of rank r has rank r * r."""

    KEY_ENDINGS = endings("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")
    IGNORED = ("rank_dropout", "module_dropout", "use_effective_conv2d")

    rank: int
    alpha: float
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]

    @classmethod
    def from_options(cls, options: Options) -> Self:
        loha = cls(
            options.take("r", RANK, 8),
            options.take("alpha", NUMBER, 8),
            options.take("rank_pattern", RANK_PATTERN, {}),
            options.take("alpha_pattern", ALPHA_PATTERN, {}),
        )
        if loha.ranks[-1] > MAX_RANK:
            raise InvalidArgumentError(f"its rank squared is over {MAX_RANK}. {MERGE}")
        return loha

    @property
    def ranks(self) -> list[int]:
        return sorted({rank * rank for rank in (self.rank, *self.rank_pattern.values())})

    def take_delta(self, target: Target) -> LoraWeights:
        rank = look_up(self.rank_pattern, target.name, self.rank)
        b1, b2 = (target.take(f"hada_w{i}_a", target.rows, rank) for i in (1, 2))
        a1, a2 = (target.take(f"hada_w{i}_b", rank, target.columns) for i in (1, 2))
        a, b = (a1[:, None] * a2).flatten(0, 1), (b1[:, :, None] * b2[:, None]).flatten(1)
        return LoraWeights(a, b, look_up(self.alpha_pattern, target.name, self.alpha) / rank)


class DeLora(Method):
    KEY_ENDINGS = endings("delora_A", "delora_B", "delora_lambda", "delora_w_norm")
    IGNORED = ("r", "delora_lambda", "module_dropout", "rank_pattern", "lambda_pattern")

    def take_delta(self, target: Target) -> LoraWeights:
        a = target.take("delora_A", None, target.columns)
        b = target.take("delora_B", target.rows, len(a))
        lengths = a.norm(dim=1).clamp_min(1e-4) * b.norm(dim=0).clamp_min(1e-4)
        scale = float(target.take("delora_lambda", 1)) / len(a)
        return LoraWeights(a * target.take("delora_w_norm", target.columns), b / lengths, scale)


@dataclass(frozen=True)
class GraLora(Method):
    """A small LoRA for each of k * k blocks of the matrix."""

    KEY_ENDINGS = endings(
        "gralora_A_general.weight", "gralora_B_general.weight", "gralora_A", "gralora_B"
    )
    IGNORED = ("gralora_dropout",)

    rank: int
    hybrid_rank: int
    k: int
    alpha: float

    @classmethod
    def from_options(cls, options: Options) -> Self:
        rank, k = options.take("r", RANK, 32), options.take("gralora_k", RANK, 2)
        if rank % k or rank * k > MAX_RANK:
            raise InvalidArgumentError(
                f"its gralora_k must divide its r, and their product be at most {MAX_RANK}"
            )
        return cls(
            rank, int(options.take("hybrid_r", NUMBER, 0)), k, options.take("alpha", NUMBER, 64)
        )

    @property
    def ranks(self) -> list[int]:
        return [self.rank * self.k + self.hybrid_rank]

    def take_delta(self, target: Target) -> LoraWeights:
        k, rank, more = self.k, self.rank, self.hybrid_rank
        if target.rows % k or target.columns % k:
            raise InvalidArgumentError(f"its gralora_k does not divide the sides of {target.name}")
        a = torch.block_diag(*target.take("gralora_A", k, target.columns // k, rank).mT)
        b = torch.block_diag(*target.take("gralora_B", k, rank, target.rows // k).mT)
        # Each block of inputs hands an equal share of its ranks to each block of outputs.
        a = a.view(k, k, rank // k, -1).transpose(0, 1).flatten(0, 2)
        if more:
            a = torch.cat([a, target.take("gralora_A_general.weight", more, target.columns)])
            b = torch.cat([b, target.take("gralora_B_general.weight", target.rows, more)], 1)
        return LoraWeights(a, b, self.alpha / (rank + more))


@dataclass(frozen=True)
class Miss(Method):
    """Its A is the identity, repeated along the inputs."""

    KEY_ENDINGS = endings("miss_block")
    IGNORED = ("r", "miss_dropout", "mini_r")

    @classmethod
    def from_options(cls, options: Options) -> Self:
        if options.take("init_weights", Rule(StrictBool | str, "a name")) == "bat":
            raise InvalidArgumentError(f"it is MiSS's variant Bat, which is not low rank. {MERGE}")
        return cls()

    def take_delta(self, target: Target) -> LoraWeights:
        block = target.take("miss_block", None, None)
        if target.rows % block.shape[1]:
            raise InvalidArgumentError(f"its miss_block does not fit {target.name}")
        a = torch.arange(target.columns) % len(block) == torch.arange(len(block))[:, None]
        return LoraWeights(a.float(), block.T.repeat(target.rows // block.shape[1], 1), 1.0)


@dataclass(frozen=True)
class Paca(Method):
    """It trains a few columns."""

    KEY_ENDINGS = endings("paca_indices", "paca_delta")
    IGNORED = ("r", "random_seed", "paca_indices_pattern")

    alpha: float

    @classmethod
    def from_options(cls, options: Options) -> Self:
        return cls(options.take("paca_alpha", NUMBER, 8))

    def take_delta(self, target: Target) -> LoraWeights:
        a = torch.arange(target.columns) == target.take("paca_indices", None)[:, None]
        if not a.any(1).all():
            raise InvalidArgumentError(f"its paca_indices name a column that {target.name} lacks")
        b = target.take("paca_delta", target.rows, len(a))
        return LoraWeights(a.float(), b, self.alpha / len(a))
