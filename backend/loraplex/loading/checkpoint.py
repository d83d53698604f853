"""Reads a base model's tensors by module, and checks them against its config."""

from functools import cached_property
from pathlib import Path

import torch

from loraplex.kernels.layout import DTYPES
from loraplex.layers.modules import Module, bare_name
from loraplex.loading.weight_files import UNGATHERED, WeightFiles
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError

# Old checkpoints carry these buffers, which transformers also works out afresh.
_DERIVED = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", ".position_ids")


class Checkpoint:
    """Its tensors are backed by the files, so copy one to keep it. Safe to read from any thread."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.spec, self.folder = spec, folder
        self._files = WeightFiles(folder)
        self._stored = {bare_name(name): name for name in self._files.names}
        # The tower reads its own, and only on the first rank.
        tower = (module.parameter(kind) for module in spec.vision_modules for kind in module.shapes)
        self._unread = {name for name in self._files.names if not name.endswith(_DERIVED)}
        self._unread -= set(map(self._stored_name, tower))

    @property
    def dtype(self) -> torch.dtype:
        name = self._stored_name(f"{self.spec.projections[0].name}.weight")
        if name not in self._files.names:  # transformers renames some as it loads them
            name = next((n for n in self._files.names if "proj" in n), min(self._files.names))
        stored = self._files.read(name).dtype
        return stored if stored in DTYPES else torch.float32

    @cached_property
    def is_tied(self) -> bool:
        """If a tied model's files hold two different matrices, transformers unties them."""
        spec = self.spec
        return spec.tied_head and torch.equal(*map(self.weight, (spec.embedding, spec.head)))

    def weight(self, module: Module) -> torch.Tensor:
        """[out, in] for a projection, [vocabulary, hidden] for the embedding and the head."""
        spec, name = self.spec, f"{module.name}.weight"
        if module.is_norm:
            return self.read(name, module.in_features)
        if module.kind in ("embedding", "lm_head"):
            if spec.tied_head and self._stored_name(name) not in self._files.names:
                other = spec.embedding if module is spec.head else spec.head
                name = f"{other.name}.weight"
            return self.read(name, spec.vocab_size, spec.hidden_size)
        if module.transposed:
            return self.read(name, module.in_features, module.out_features).T
        return self.read(name, module.out_features, module.in_features)

    def bias(self, module: Module) -> torch.Tensor | None:
        if not module.has_bias:
            return None
        return self.read(f"{module.name}.bias", module.out_features)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        name = self._stored_name(name)
        if name not in self._files.names:
            remedy = "Check that config.json and the weights are of one model"
            if any(".lora_A." in stored for stored in self._files.names):
                remedy = "They hold an unmerged LoRA: call PEFT's merge_and_unload before saving"
            raise InvalidArgumentError(f"the model's weights lack {name}. {remedy}")
        tensor = self._files.read(name)
        if not tensor.numel() or tensor.ndim == 1 < len(shape):
            raise InvalidArgumentError(
                f"the model's {name} is {list(tensor.shape)}, not {list(shape)}. {UNGATHERED}"
            )
        if tensor.shape != shape:
            raise InvalidArgumentError(
                f"the model's {name} is {list(tensor.shape)}, but its config implies {list(shape)}"
            )
        if tensor.dtype not in (*DTYPES, torch.float64):
            raise InvalidArgumentError(
                f"the model's {name} is {tensor.dtype}: not implemented. Serve an unquantised copy"
            )
        self._unread.discard(name)
        return tensor

    def require_all_read(self) -> None:
        """A tensor left over is a part of the model that the decoder would silently skip."""
        self._files.stop_caching()
        if self._unread:
            raise InvalidArgumentError(
                f"the model's weights hold {len(self._unread)} tensors that its architecture "
                f"does not use, such as {min(self._unread)}. If config.json is right, load the "
                "model in transformers and call save_pretrained to drop them"
            )

    def _stored_name(self, name: str) -> str:
        return name if name in self._files.names else self._stored.get(bare_name(name), name)
