"""Describes a model's modules, as its checkpoint and PEFT name them. Holds no weights."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

# What PEFT, DDP and each version of transformers put in front of a module's name.
_WRAPPERS = re.compile(r"^((base_model|model|module|language_model|text_model|transformer)\.)+")

# A "head_norm" norms each attention head separately, with one weight that the heads share.
Kind = Literal["linear", "expert", "norm", "head_norm", "embedding", "lm_head"]


def bare_name(name: str) -> str:
    """Strips the wrappers, so that every spelling of a module or a parameter gives one name."""
    return _WRAPPERS.sub("", name).replace("vision_tower.vision_model.", "vision_tower.")


class Split(NamedTuple):
    """How tensor-parallel ranks divide a module. With no axis, every rank holds all of it."""

    axis: Literal["outputs", "inputs"] | None = None
    unit: int = 1  # features that stay on one rank, such as those of one attention head
    is_hidden: bool = False  # the code around the module has whole inputs and outputs


class Module(NamedTuple):
    """A module that an adapter may change.

    A fused module, such as one that computes q, k and v, has several slices of output. Each slice
    of each module is a "target", with its own number and its own entry in an adapter's table.
    """

    name: str
    kind: Kind
    in_features: int  # for a norm, the length of its weight
    widths: tuple[int, ...]  # of the slices
    split: Split = Split()
    has_bias: bool = False
    transposed: bool = False  # the checkpoint stores the matrix as [in, out], as Conv1D does
    weight_offset: float = 0.0  # a norm adds this to its stored weight
    target: int = 0  # the number of the first slice

    @property
    def out_features(self) -> int:
        return sum(self.widths)

    @property
    def is_norm(self) -> bool:
        return self.kind in ("norm", "head_norm")


class TorchModule(NamedTuple):
    """A module that torch runs: one of a vision tower, or a hosted model's norm or router.

    A parameter that stands alone in a tower counts as a module too.
    """

    name: str
    is_linear: bool
    shapes: Mapping[str, tuple[int, ...]]  # of its "weight" and "bias", or of "" if it is alone
    kind: str = "torch"

    @property
    def out_features(self) -> int:
        return self.shapes["weight"][0]

    def parameter(self, part: str) -> str:
        return f"{self.name}.{part}" if part else self.name


class ExpertBank(NamedTuple):
    """One layer's experts, whose matrices transformers keeps stacked in two parameters."""

    name: str
    size: int  # the number of experts
    ups: tuple[Module, ...]  # expert by expert. If they are gated, a gate and an up for each
    downs: tuple[Module, ...]
    parameters: tuple[str, ...]  # the names of the two stacks

    def by_expert(self, modules: Sequence[Module]) -> list[Sequence[Module]]:
        each = len(modules) // self.size
        return [modules[start : start + each] for start in range(0, len(modules), each)]


AnyModule = Module | TorchModule
