"""Methods that put virtual tokens before the prompt. PEFT saves only what their networks make."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple, Self

import torch
from pydantic import Field, StrictInt

from loraplex.adapters.peft.keys import SavedTensors
from loraplex.adapters.peft.methods.interface import Method
from loraplex.adapters.peft.options import Options
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.validation import Rule

_COUNT = Rule(Annotated[StrictInt, Field(ge=1, le=2**20)], "a whole number from 1")


class VirtualTokens(NamedTuple):
    """They have either embeddings, or keys and values for every layer."""

    embeddings: torch.Tensor | None = None  # [tokens, hidden]
    prefix: torch.Tensor | None = None  # [tokens, layers, 2, KV heads, head_dim]

    @property
    def num_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self if tensor is not None)


@dataclass(frozen=True)
class PromptTuning(Method):
    """Also P-tuning."""

    SHARED_KEYS = "prompt_embeddings"
    HAS_TARGETS = False
    IGNORED: ClassVar[tuple[str, ...]] = (
        *("token_dim", "num_attention_heads", "num_layers"),
        *("prompt_tuning_init", "prompt_tuning_init_text", "tokenizer_name_or_path"),
        *("tokenizer_kwargs", "encoder_reparameterization_type", "encoder_hidden_size"),
        *("encoder_num_layers", "encoder_dropout", "prefix_projection", "num_frozen_tokens"),
    )

    count: int
    halves: int | None  # 2 if it was made for an encoder-decoder

    @classmethod
    def from_options(cls, options: Options) -> Self:
        if (count := options.take("num_virtual_tokens", _COUNT)) is None:
            raise InvalidArgumentError(
                "its config lacks num_virtual_tokens. Restore its own config"
            )
        return cls(count, options.take("num_transformer_submodules", _COUNT))

    def take_tokens(self, saved: SavedTensors, model: ModelSpec) -> VirtualTokens:
        if not model.takes_embeddings:
            raise InvalidArgumentError(
                f"virtual tokens are not implemented for this {model.family} model, which treats "
                "given embeddings differently from its own"
            )
        return VirtualTokens(embeddings=self._take(saved, model, model.hidden_size))

    def _take(self, saved: SavedTensors, model: ModelSpec, width: int) -> torch.Tensor:
        """An encoder-decoder's may have as many rows again, which `generate` does not use."""
        rows = saved.shared("prompt_embeddings", 2)
        halves = 1 + (model.kind == "encoder-decoder")
        if self.halves not in (None, halves):
            raise InvalidArgumentError(
                f"its num_transformer_submodules is {self.halves}, where this model calls for "
                f"{halves}. Serve it on the base model that it was trained on"
            )
        if len(rows) not in (self.count, self.count * halves) or rows.shape[1] != width:
            raise InvalidArgumentError(
                f"its prompt_embeddings are {list(rows.shape)}, where this model and its config "
                f"call for {[self.count, width]}. Serve it on the base model that it was trained on"
            )
        if not rows.isfinite().all():
            raise InvalidArgumentError("its prompt_embeddings hold NaN or infinity")
        return rows[: self.count].clone()


class PrefixTuning(PromptTuning):
    """Also cartridges."""

    def take_tokens(self, saved: SavedTensors, model: ModelSpec) -> VirtualTokens:
        if (shape := model.prefix_shape) is None:
            raise InvalidArgumentError(
                f"a prefix is not implemented for this {model.family} model, whose layers do not "
                "all keep plain keys and values of one shape. Run it with PEFT"
            )
        layers, heads, dim = shape
        rows = self._take(saved, model, layers * 2 * heads * dim)
        prefix = rows.view(-1, layers, 2, heads, dim)
        if model.kind == "encoder-decoder":  # PEFT lays two copies end to end, and deals out pairs
            prefix = prefix[:, torch.arange(layers) * 2 % layers]
        return VirtualTokens(prefix=prefix)
