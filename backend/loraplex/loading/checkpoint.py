"""Reads a base model's tensors by module, and checks them against its config."""

from functools import cached_property
from pathlib import Path

import torch

from loraplex.kernels.layout import DTYPES
from loraplex.layers.coded import Matrix, dense
from loraplex.layers.modules import Module, bare_name
from loraplex.loading.stored import Stored
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError

# Old checkpoints carry these buffers, which transformers also works out afresh.
_DERIVED = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", ".position_ids")


class Checkpoint:
    """Its tensors are backed by the files, so copy one to keep it. Safe to read from any thread."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.spec, self.folder = spec, folder
        self.stored = stored = Stored(folder)
        self._keys = {bare_name(name): name for name in stored.names}
        # The tower reads its own, and only on the first rank.
        tower = (module.parameter(kind) for module in spec.vision_modules for kind in module.shapes)
        self._unread = {name for name in stored.names if not name.endswith(_DERIVED)}
        self._unread -= set(map(self._key, tower))
        if not spec.generates:  # a classifier's head is read apart
            self._unread -= {
                name for name in stored.names if name.startswith(("score.", "classifier."))
            }

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self.stored.names

    @property
    def dtype(self) -> torch.dtype:
        """Of the plain matrices or, in a checkpoint with none, of whatever else it has."""
        plain = self.stored.names - self.stored.coded.keys()
        first = self.spec.embedding if self.stored.coded else self.spec.projections[0]
        if (key := self._key(f"{first.name}.weight")) not in plain:  # transformers renames some
            key = min(plain, key=lambda key: ("proj" not in key, not key.endswith("weight"), key))
        stored = self.stored.files.read(key).dtype
        return stored if stored in DTYPES else torch.float32

    @cached_property
    def is_tied(self) -> bool:
        """If a tied model's files hold two different matrices, transformers unties them."""
        ends = (self.spec.embedding, self.spec.head)
        is_stored_once = not all(f"{module.name}.weight" in self for module in ends)
        return self.spec.tied_head and (is_stored_once or torch.equal(*map(self.weight, ends)))

    def matrix(self, module: Module) -> Matrix:
        spec, name = self.spec, f"{module.name}.weight"
        if module.kind not in ("embedding", "lm_head"):
            shape = (module.out_features, module.in_features)
            return self.stored.matrix(self._take(name), *shape, transposed=module.transposed)
        if spec.tied_head and name not in self:
            name = f"{(spec.embedding if module is spec.head else spec.head).name}.weight"
        return self.stored.matrix(self._take(name), spec.vocab_size, spec.hidden_size)

    def weight(self, module: Module) -> torch.Tensor:
        if module.is_norm:
            return self.read(f"{module.name}.weight", module.in_features)
        return dense(self.matrix(module))

    def bias(self, module: Module) -> torch.Tensor | None:
        if not module.has_bias:
            return None
        return self.read(f"{module.name}.bias", module.out_features)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self.stored.read_floats(self._take(name), *shape)

    def require_all_read(self) -> None:
        """A tensor left over is a part of the model that the decoder would silently skip."""
        if unread := [key for key in self._unread if not self._is_blank_bias(key)]:
            raise InvalidArgumentError(
                f"the model's weights hold {len(unread)} tensors that its architecture "
                f"does not use, such as {min(unread)}. If config.json is right, load the "
                "model in transformers and call save_pretrained to drop them"
            )

    def _is_blank_bias(self, key: str) -> bool:
        """AutoGPTQ gives every module a bias."""
        stem, _, ending = key.rpartition(".")
        is_candidate = ending == "bias" and f"{stem}.weight" in self.stored.coded
        return is_candidate and not self.stored.read(key).any()

    def _take(self, name: str) -> str:
        if name not in self:
            remedy = "Check that config.json and the weights are of one model"
            if any(".lora_A." in stored for stored in self.stored.names):
                remedy = "They hold an unmerged LoRA: call PEFT's merge_and_unload before saving"
            raise InvalidArgumentError(f"the model's weights lack {name}. {remedy}")
        self._unread.discard(key := self._key(name))
        return key

    def _key(self, name: str) -> str:
        return name if name in self.stored.names else self._keys.get(bare_name(name), name)
