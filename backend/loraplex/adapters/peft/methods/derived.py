"""Methods whose low-rank delta depends on the base's own matrix."""

from dataclasses import dataclass
from typing import Self

import torch
from transformers.activations import ACT2FN

from loraplex.adapters.peft.methods.interface import Method, Target, endings
from loraplex.adapters.peft.methods.lora import NUMBER
from loraplex.adapters.peft.options import Options
from loraplex.kernels.tiling import LoraWeights
from loraplex.runtime.errors import InvalidArgumentError, shown

_MAX_DEPTH = 8


@dataclass(frozen=True)
class Hra(Method):
    """The matrix times a chain of reflections, which moves only the span of their vectors."""

    KEY_ENDINGS = endings("hra_u")
    IGNORED = ("r",)

    is_orthogonal: bool

    @classmethod
    def from_options(cls, options: Options) -> Self:
        return cls(options.flag("apply_GS"))

    def take_delta(self, target: Target) -> LoraWeights:
        vectors, weight = target.take("hra_u", target.columns, None), target.weight()
        vectors = (
            torch.linalg.qr(vectors).Q if self.is_orthogonal else vectors / vectors.norm(dim=0)
        )
        b = weight @ vectors
        for i in range(b.shape[1]):  # each reflects the matrix as those before it have left it
            b[:, i] = -2 * (b[:, i] + b[:, :i] @ (vectors[:, :i].T @ vectors[:, i]))
        return LoraWeights(vectors.T, b, 1.0)


@dataclass(frozen=True)
class Deft(Method):
    KEY_ENDINGS = endings("deft_P", "deft_R")
    IGNORED = ("r", "init_scale", "deft_dropout")

    decomposition: str
    alpha: float | None
    only_removes: bool

    @classmethod
    def from_options(cls, options: Options) -> Self:
        if (name := options.text("decomposition_method", "relu")) not in ("relu", "qr"):
            raise InvalidArgumentError(f"its decomposition_method {shown(name)} is not implemented")
        return cls(name, options.take("alpha", NUMBER), options.flag("para"))

    def take_delta(self, target: Target) -> LoraWeights:
        b = target.take("deft_P", target.rows, None)
        b, right = (b, b.relu()) if self.decomposition == "relu" else [torch.linalg.qr(b).Q] * 2
        a, rank = -right.T @ target.weight(), b.shape[1]
        if not self.only_removes:
            a += target.take("deft_R", rank, target.columns) * (self.alpha or rank) / rank
        return LoraWeights(a, b, 1.0)


@dataclass(frozen=True)
class Peanut(Method):
    """A small network makes its A from the matrix."""

    KEY_ENDINGS = endings(
        "peanut_A.weight",
        "peanut_B.weight",
        *(f"peanut_{half}coders.{i}.weight" for half in ("en", "de") for i in range(_MAX_DEPTH)),
    )
    IGNORED = ("r",)

    depth: int
    activation: str
    scale: float

    @classmethod
    def from_options(cls, options: Options) -> Self:
        depth, name = options.take("depth", NUMBER, 0), options.text("act_fn", "relu")
        if depth not in range(_MAX_DEPTH + 1) or name not in ACT2FN or [*ACT2FN[name].parameters()]:
            raise InvalidArgumentError(
                f"its depth must be 0 to {_MAX_DEPTH}, and its act_fn one without parameters"
            )
        return cls(int(depth), name, options.take("scaling", NUMBER, 1.0))

    def take_delta(self, target: Target) -> LoraWeights:
        activate, first = ACT2FN[self.activation], target.take("peanut_A.weight", None, target.rows)
        a, rank, skipped = activate(first @ target.weight()), len(first), []
        for i in range(self.depth):
            skipped.append(a)
            a = activate(target.take(f"peanut_encoders.{i}.weight", rank, rank) @ a)
        for i in range(self.depth):
            a = activate(target.take(f"peanut_decoders.{i}.weight", rank, rank) @ a) + skipped.pop()
        return LoraWeights(a, target.take("peanut_B.weight", target.rows, rank), self.scale)
