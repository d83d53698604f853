"""Methods that build each module's delta from tensors that all modules share."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch

from loraplex.adapters.peft.methods.interface import Method, Target, endings
from loraplex.adapters.peft.methods.lora import RANK
from loraplex.adapters.peft.options import MERGE, Options
from loraplex.kernels.tiling import LoraWeights
from loraplex.runtime.errors import InvalidArgumentError


@dataclass(frozen=True)
class Vera(Method):
    STEM: ClassVar[str] = "vera"
    KEY_ENDINGS = endings("vera_lambda_b", "vera_lambda_d")
    SHARED_KEYS = "vera_[AB]"
    IGNORED: ClassVar[tuple[str, ...]] = ("projection_prng_key", "vera_dropout", "d_initial")

    rank: int

    @classmethod
    def from_options(cls, options: Options) -> Self:
        _require_projections(options)
        return cls(options.take("r", RANK, 256))

    @property
    def ranks(self) -> list[int]:
        return [self.rank]

    def take_delta(self, target: Target) -> LoraWeights:
        a, b = (target.saved.shared(f"{self.STEM}_{side}", 2) for side in "AB")
        if (
            a.shape[1] < target.columns
            or len(b) < target.rows
            or not len(a) >= b.shape[1] == self.rank
        ):
            raise InvalidArgumentError(
                f"its projections do not fit {target.name}. Serve it on its own base model"
            )
        # PVeRA has as many rows again, for the variances that it samples by.
        a = target.take(f"{self.STEM}_lambda_d", len(a))[:, None] * a[:, : target.columns]
        b = target.take(f"{self.STEM}_lambda_b", target.rows)[:, None] * b[: target.rows]
        return LoraWeights(a[: self.rank], b, 1.0)


class Pvera(Vera):
    STEM = "pvera"
    KEY_ENDINGS = endings("pvera_lambda_b", "pvera_lambda_d")
    SHARED_KEYS = "pvera_[AB]"
    IGNORED = (*Vera.IGNORED, "pvera_dropout", "generator_seed")

    @classmethod
    def from_options(cls, options: Options) -> Self:
        if options.raw.get("sample_at_inference"):
            raise InvalidArgumentError("it sets sample_at_inference, so its answers are random")
        return super().from_options(options)


@dataclass(frozen=True)
class VbLora(Method):
    KEY_ENDINGS = endings("vblora_logits_A", "vblora_logits_B")
    SHARED_KEYS = "vblora_vector_bank"
    IGNORED = (
        "num_vectors",
        "vector_length",
        "vblora_dropout",
        "init_vector_bank_bound",
        "init_logits_std",
    )

    rank: int
    top: int

    @classmethod
    def from_options(cls, options: Options) -> Self:
        if options.flag("save_only_topk_weights"):
            raise InvalidArgumentError("it sets save_only_topk_weights. Save it again without that")
        return cls(options.take("r", RANK, 4), options.take("topk", RANK, 2))

    @property
    def ranks(self) -> list[int]:
        return [self.rank]

    def take_delta(self, target: Target) -> LoraWeights:
        bank = target.saved.shared("vblora_vector_bank", 2)
        count, length = bank.shape
        if target.rows % length or target.columns % length or self.top > count:
            raise InvalidArgumentError(f"its bank of vectors does not fit {target.name}")

        def blend(logits: torch.Tensor) -> torch.Tensor:
            top, chosen = logits.topk(self.top)
            return (top.softmax(-1)[..., None] * bank[chosen]).sum(-2)

        a = blend(target.take("vblora_logits_A", self.rank, target.columns // length, count))
        b = blend(target.take("vblora_logits_B", target.rows // length, self.rank, count))
        return LoraWeights(a.flatten(1), b.mT.flatten(0, 1), 1.0)


class TinyLora(Method):
    KEY_ENDINGS = endings("tinylora_A", "tinylora_B", "tinylora_P")
    SHARED_KEYS = r"tinylora_v\.0"
    IGNORED = ("r", "u", "projection_seed", "init_v_bound", "tinylora_dropout", "weight_tying")

    @classmethod
    def from_options(cls, options: Options) -> Self:
        _require_projections(options)
        if options.raw.get("weight_tying") != 1:
            raise InvalidArgumentError(
                f"its weight_tying is not 1, so its file does not say which module uses which "
                f"vector. {MERGE}"
            )
        return cls()

    def take_delta(self, target: Target) -> LoraWeights:
        a = target.take("tinylora_A", None, target.columns)
        vector = target.saved.shared("tinylora_v.0", 1)
        middle = torch.tensordot(vector, target.take("tinylora_P", len(vector), len(a), len(a)), 1)
        return LoraWeights(middle @ a, target.take("tinylora_B", target.rows, len(a)), 1.0)


def _require_projections(options: Options) -> None:
    if "save_projection" in options.raw and not options.flag("save_projection"):
        raise InvalidArgumentError(
            "it was saved without its random projections, which another machine need not draw "
            "alike. Save it again with save_projection=True"
        )
