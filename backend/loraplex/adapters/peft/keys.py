"""Sorts an adapter's tensors by module, whichever trainer named them."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

import torch

from loraplex.adapters.peft.options import MERGE
from loraplex.layers.modules import AnyModule, ExpertBank, TorchModule, bare_name
from loraplex.loading.weight_files import UNGATHERED
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError

# What torch.compile, checkpointing and FSDP put into a module's name.
_HIDDEN_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
ADAPTER_NAME = r"(\.(?!weight$|bias$)[^.]+)?"  # which a raw state dict has in its keys
# Patterns for the end of a key, each with the part of a module that it means. The first match wins.
KeyEndings = tuple[tuple[str, str], ...]
# Those that any method may save. "base" parts are the model's own parameters, which a tied
# embedding and head share. "own" parts are copies.
_SHARED_ENDINGS: KeyEndings = (
    (rf"(token_adapter\.)?trainable_tokens_delta{ADAPTER_NAME}", "token rows"),
    (rf"modules_to_save{ADAPTER_NAME}\.weight", "own weight"),
    (rf"modules_to_save{ADAPTER_NAME}\.bias", "own bias"),
    (r"((token_adapter\.)?base_layer|original_module)\.weight", "base weight"),
    (r"(base_layer|original_module)\.bias", "base bias"),
    (r"weight", "weight"),
    (r"bias", "bias"),
)
# What VeLoRA and MonteCLoRA keep for training, and buffers that transformers works out afresh.
_INERT = re.compile(r"\.(lora_velora_embed|lora_monteclora_sampler|rotary_emb\.inv_freq)(\.|$)")
_OLD_EXPERT_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_KEY_NAMES = {"A": "lora_A", "B": "lora_B", "B's bias": "lora_B.bias"}


class SavedTensors:
    """An adapter's tensors. Each is handed out once, so that those left over are known."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        model: ModelSpec,
        endings: KeyEndings,
        saves: Callable[[str], bool],
        ties_weights: bool,
        shared_keys: str = "(?!)",
        head_modules: Iterable[TorchModule] = (),
    ) -> None:
        """`saves` says whether a module is in modules_to_save. `endings` and `shared_keys` are the
        method's. `head_modules` are those of a classifier."""
        modules, idle = _modules_by_name(model), tuple(f"{bare_name(x)}." for x in model.idle_parts)
        modules |= {_short(bare_name(own.name), model): own for own in head_modules}
        self._shared: dict[str, torch.Tensor] = {}
        self._parts: dict[tuple[str, str], tuple[str, torch.Tensor]] = {}
        self._names: dict[str, str] = {}
        # PEFT ties the head to a saved embedding, and takes the head out of modules_to_save.
        ties = model.tied_head and ties_weights and saves(model.embedding.name)
        strays = []
        for key, tensor in tensors.items():
            if re.fullmatch(shared_keys, own_key := key.removeprefix("base_model.")):
                self._shared[own_key] = tensor
                continue
            name, short_name, part = _split(key, endings)
            short_name = _short(short_name, model)
            if (module := modules.get(short_name)) is None:
                if not _INERT.search(key) and not f"{short_name}.".startswith(idle):
                    strays.append(key)
                continue
            if part in ("weight", "bias"):
                is_own = saves(name) or (ties and module is model.head)
                part = f"{'own' if is_own else 'base'} {part}"
            elif part.startswith("mlx") and tensor.ndim == 2:
                part, tensor = part[-1], tensor.T
            elif part in ("A", "B") and module.kind == "torch" and tensor.ndim > 2:
                tensor = tensor.flatten(1)  # of a convolution
            first_key, first = self._parts.setdefault((module.name, part), (key, tensor))
            if first is not tensor and not torch.equal(first, tensor):
                raise InvalidArgumentError(
                    f"{first_key} and {key} are the same tensor, and differ. "
                    "Save one adapter, with PEFT's save_pretrained"
                )
            self._names[module.name] = name
        _refuse_strays(strays)

    def name(self, module: AnyModule) -> str:
        """As it was called in training, which is what the config's patterns were written for."""
        return self._names.get(module.name, module.name)

    def shared(self, key: str, ndim: int) -> torch.Tensor:
        """A tensor of no one module, in fp32. It may be asked for again."""
        if (tensor := self._shared.get(key)) is None or tensor.ndim != ndim:
            raise InvalidArgumentError(f"its weights lack {key} with {ndim} axes. Save it again")
        return tensor.float()

    def is_adapted(self, module: AnyModule) -> bool:
        """Whether any of its method's own tensors is left for that module."""
        parts = (part for name, part in self._parts if name == module.name)
        return any(not part.startswith(("own ", "base ")) for part in parts)

    def has_any(self, modules: Iterable[AnyModule]) -> bool:
        return any(module.name in self._names for module in modules)

    def peek(self, module: AnyModule, part: str) -> torch.Tensor | None:
        return self._parts.get((module.name, part), ("", None))[1]

    def take(self, module: AnyModule, part: str, *shape: int) -> torch.Tensor | None:
        key, tensor = self._parts.pop((module.name, part), ("", None))
        if tensor is not None and not tensor.numel() and 0 in shape:  # as AdaLoRA prunes them
            return tensor.new_empty(shape)
        if tensor is not None and tensor.shape != shape:
            if tensor.ndim == 1 < len(shape):
                raise InvalidArgumentError(f"{key} is flat, not {list(shape)}. {UNGATHERED}")
            raise InvalidArgumentError(
                f"{key} is {list(tensor.shape)}, where this model and the adapter's config call "
                f"for {list(shape)}. {_remedy(part, tensor.shape, shape)}"
            )
        return tensor

    def require(self, module: AnyModule, part: str, *shape: int) -> torch.Tensor:
        if (tensor := self.take(module, part, *shape)) is None:
            raise InvalidArgumentError(
                f"its config calls for {_KEY_NAMES.get(part, part)} of {module.name}, which is "
                "missing from its weights. Save it again, or serve it on its own base model"
            )
        return tensor

    def require_all_taken(self) -> None:
        if self._parts:
            keys = sorted(key for key, _ in self._parts.values())
            raise InvalidArgumentError(
                f"{len(keys)} of its tensors would go unused, such as {keys[0]}. Either its config "
                "is not the one that it was trained with, or it replaces a projection whole. "
                f"Restore the config, or: {MERGE.lower()}"
            )


def wrapper_of(bank: ExpertBank, depth: int) -> TorchModule:
    """Where PEFT saves the LoRA of a stacked parameter, with `depth` more wrappers around it."""
    return TorchModule(bank.name + ".base_layer" * depth, False, {})


def _short(bare: str, model: ModelSpec) -> str:
    """A class with a head has the encoder under a name such as `roberta`."""
    return bare_name(bare.removeprefix(f"{model.backbone}.")) if model.backbone else bare


def _modules_by_name(model: ModelSpec) -> dict[str, AnyModule]:
    every: list[AnyModule] = [*model.all_modules, *model.vision_modules, *model.torch_modules]
    every += [wrapper_of(bank, depth) for bank in model.experts for depth in (0, 1)]
    modules = {bare_name(module.name): module for module in every}
    for name, module in list(modules.items()) if model.experts else ():
        start, _, end = name.rpartition(".")
        if module.kind == "expert" or end == "gate":  # as Mixtral had them before transformers 5
            start = f"{start}.".replace(".mlp.", ".block_sparse_moe.")
            modules.setdefault(start + _OLD_EXPERT_NAMES.get(end, end), module)
    return modules


def finite(tensor: torch.Tensor, module: AnyModule) -> torch.Tensor:
    if not tensor.isfinite().all():
        raise not_finite(module)
    return tensor


def not_finite(module: AnyModule) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"its weights for {module.name} hold NaN or infinity, or overflow the server's dtype. "
        "Use a checkpoint from before the training diverged"
    )


@lru_cache(8192)  # adapters of one model have the same keys
def _split(key: str, endings: KeyEndings) -> tuple[str, str, str]:
    """The module's name, that name without wrappers, and the part."""
    key = _HIDDEN_WRAPPERS.sub("", key)
    for ending, part in (*endings, *_SHARED_ENDINGS):
        if match := re.search(rf"\.({ending})$", key):
            name = key[: match.start()].removeprefix("module.").removeprefix("base_model.model.")
            return name, bare_name(name), part
    return key, bare_name(key), "weight"  # a parameter that stands alone, if anything


def _remedy(part: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    """A tensor of another rank is no sign of another base model."""
    axis = {"A": 1, "B": 0}.get(part)  # whose length the model sets
    if axis is not None and len(found) == 2 and found[axis] == wanted[axis]:
        return "Its r or rank_pattern is not that of its weights: restore its own config"
    return "Serve it on the base model that it was trained on"


def _refuse_strays(keys: list[str]) -> None:
    for key in keys:
        if re.search(r"(^|\.)(score|classifier|v_head|qa_outputs)\.", key):
            raise InvalidArgumentError(
                f"it has a head ({key}) that its task_type does not account for. For a classifier, "
                'set task_type to "SEQ_CLS" or "TOKEN_CLS", and serve it on its own base model'
            )
    if keys:
        raise InvalidArgumentError(
            f"{len(keys)} of its tensors belong to no module that can be adapted in this model, "
            f"such as {min(keys)}. Serve it on the base model that it was trained on"
        )
