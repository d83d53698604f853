"""Works out the tasks of the base model and of each adapter, and reads their heads."""

import contextlib
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers

from loraplex.adapters.peft.config import AdapterConfig
from loraplex.adapters.peft.keys import SavedTensors, finite
from loraplex.adapters.peft.kinds import READING_TASKS
from loraplex.adapters.peft.layers import LayerChanges
from loraplex.adapters.peft.sentence_files import (
    Files,
    makes_embeddings,
    message_format,
    read_embedder,
    read_object,
)
from loraplex.layers.modules import TorchModule
from loraplex.models.hosted.refusals import refusing
from loraplex.models.protocol import BaseWeights
from loraplex.models.readouts import Readout, Tasks
from loraplex.models.readouts.classifier import Classifier, head_network
from loraplex.models.readouts.embedder import Embedder
from loraplex.models.spec import ModelSpec
from loraplex.registry.files import EMBEDDER_FILE, HEAD_FILES
from loraplex.runtime.errors import InvalidArgumentError

MAX_CLASSES = 100_000
TASK_NAMES = {"FEATURE_EXTRACTION": "embed", "SEQ_CLS": "classify", "TOKEN_CLS": "classify"}
_CLASSES = {"ForSequenceClassification": "SEQ_CLS", "ForTokenClassification": "TOKEN_CLS"}
# No module of a head is likely to have this size, so it marks the one that gives the logits.
_SOME_CLASSES = 9973
# A module's weight or bias as the adapter has it, given the base's.
_Change = Callable[[TorchModule, str, torch.Tensor | None], torch.Tensor | None]


class ReadoutReader:
    """Safe to call from any thread. Every `task` is one of PEFT's."""

    def __init__(self, folder: Path, model: ModelSpec, base: Callable[[], BaseWeights]) -> None:
        self._folder, self._model, self._base = folder, model, base
        paths = ((name, folder / name) for name in HEAD_FILES)
        self._files = {name: path.read_bytes() for name, path in paths if path.is_file()}
        self._config = read_object(self._files, "config.json")
        self._class = str((self._config.get("architectures") or [""])[0])
        self._network = lru_cache(2)(self._build_network)

    @cached_property
    def base_tasks(self) -> Tasks:
        tasks: dict[str, Readout | None] = {"generate": None} if self._model.generates else {}
        if task := next((x for end, x in _CLASSES.items() if self._class.endswith(end)), None):
            tasks["classify"] = self._classifier(task, {}, lambda _, __, base: base)
        elif not tasks:
            tasks["embed"] = self._embedder(self._files)
        elif makes_embeddings(self._files) and self._model.kind == "decoder":
            with contextlib.suppress(InvalidArgumentError):  # it still generates
                tasks["embed"] = self._embedder(self._files)
        return tasks

    def task_of(self, config: AdapterConfig, files: Files) -> str | None:
        """One of READING_TASKS, or None for an adapter that has the base model's tasks."""
        task = config.task if config.task in READING_TASKS else None
        if makes_embeddings(files):
            task = "FEATURE_EXTRACTION"
        elif EMBEDDER_FILE in files:
            task = "SEQ_CLS"
            if message_format(files):
                raise InvalidArgumentError("it ranks through a chat template: not implemented")
        if task and self._model.kind == "encoder-decoder":
            raise InvalidArgumentError(f"its task {task} is not implemented for an encoder-decoder")
        if config.task and not task and not self._model.generates:
            raise InvalidArgumentError(
                f"its task_type is {config.task}, and this {self._model.family} model generates no "
                "text. Correct its task_type, or serve it on its own base model"
            )
        return task

    def modules(self, task: str | None) -> tuple[TorchModule, ...]:
        """Those that a classifier's head may have."""
        if task not in _CLASSES.values():
            return ()
        if self._model.kind == "encoder":
            return self._network(task == "TOKEN_CLS")[1]
        shapes = {"weight": (_SOME_CLASSES, self._model.hidden_size), "bias": (_SOME_CLASSES,)}
        return tuple(TorchModule(name, True, shapes) for name in ("score", "classifier"))

    def read(self, task: str, files: Files, saved: SavedTensors, layers: LayerChanges) -> Readout:
        """The result shares no memory with the adapter's file."""
        if task == "FEATURE_EXTRACTION":
            return self._embedder(files if makes_embeddings(files) else self._files)

        def change(module: TorchModule, part: str, base: torch.Tensor | None) -> Any:
            found = (saved.peek(module, f"{whose} {part}") for whose in ("own", "base"))
            shape = next((own.shape for own in found if own is not None), None)
            value = base if shape is None else layers.take_parameter(module, part, *shape)
            if value is not None and part == "weight" and saved.is_adapted(module):
                return layers.merged(module, value.float())
            return value

        return self._classifier(task, files, change, saved)

    def _embedder(self, files: Files) -> Embedder:
        is_causal = self._class.endswith("ForCausalLM") and self._config.get("is_causal", True)
        plain = Embedder(("lasttoken" if is_causal else "mean",), self._model.output_size)
        return read_embedder(files, plain)

    def _classifier(
        self, task: str, files: Files, change: _Change, saved: SavedTensors | None = None
    ) -> Classifier:
        per_token, modules = task == "TOKEN_CLS", self.modules(task)
        network = self._network(per_token)[0] if self._model.kind == "encoder" else None
        if network is None:  # a decoder's head has one of those names
            has_second = bool(saved and saved.has_any(modules[1:]))
            is_second = has_second or self._find("classifier.weight") is not None
            modules = modules[1:] if is_second else modules[:1]
        weights, missing = {}, []
        for module in modules:
            for part, shape in module.shapes.items():
                name, is_last = module.parameter(part), module is modules[-1]
                value = change(module, part, self._find(name, *(() if is_last else shape)))
                if value is not None:
                    weights[name] = finite(value.to(torch.float32, copy=True), module)
                elif network or part == "weight":
                    missing.append(name)
        if missing:
            raise InvalidArgumentError(
                f"its head needs {', '.join(missing)}, which it did not save and the base model "
                "lacks, so PEFT would draw them at random. Train with them in modules_to_save"
            )
        count = _count_classes(modules, weights)
        own = read_object(files, "config.json")
        # The base's labels are its own head's, so they are the adapter's only if as many.
        config = next((x for x in (own, self._config) if len(_labels(x)) == count), {})
        pad_id = (self._config | own).get("pad_token_id")
        return Classifier(
            weights,
            network,
            labels=_labels(config) or tuple(f"LABEL_{i}" for i in range(count)),
            per_token=per_token,
            activation=_activation(
                count, config | own, read_object(files or self._files, EMBEDDER_FILE)
            ),
            pad_id=pad_id if isinstance(pad_id, int) else None,
        )

    def _find(self, name: str, *shape: int) -> torch.Tensor | None:
        names = (name, name.removeprefix(f"{self._model.backbone}."))
        return next((self._base().read(own, *shape) for own in names if own in self._base()), None)

    def _build_network(self, per_token: bool) -> tuple[Any, tuple[TorchModule, ...]]:
        left_out = ("id2label", "label2id", "quantization_config")
        raw = {key: x for key, x in self._config.items() if key not in left_out}
        raw["num_labels"] = _SOME_CLASSES
        with refusing("transformers has no such head for this model"):
            config = transformers.AutoConfig.for_model(**raw)
            return head_network(config, per_token=per_token)


def _count_classes(modules: tuple[TorchModule, ...], weights: Mapping[str, torch.Tensor]) -> int:
    count = weights[modules[-1].parameter("weight")].shape[:1].numel()
    for module in modules:
        for part, shape in module.shapes.items():
            expected = [count if length == _SOME_CLASSES else length for length in shape]
            own = weights.get(name := module.parameter(part))
            if own is not None and list(own.shape) != expected:
                raise InvalidArgumentError(
                    f"its {name} is {list(own.shape)}, where this model calls for {expected}. "
                    "Serve it on the base model that it was trained on"
                )
    if count > MAX_CLASSES:
        raise InvalidArgumentError(f"it has {count} classes, and the limit is {MAX_CLASSES}")
    return count


def _labels(config: Mapping[str, Any]) -> tuple[str, ...]:
    names = config.get("id2label")
    if not isinstance(names, dict) or names.keys() != {*map(str, range(len(names)))}:
        return ()
    return tuple(str(names[str(i)]) for i in range(len(names)))


def _activation(count: int, config: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """As transformers' pipeline has it, unless a cross-encoder names its own."""
    if count > 1:
        is_multiple = config.get("problem_type") == "multi_label_classification"
        return "sigmoid" if is_multiple else "softmax"
    older = config.get("sentence_transformers")
    named = settings.get("activation_fn")
    named = named or (isinstance(older, dict) and older.get("activation_fn"))
    named = named or config.get("sbert_ce_default_activation_function")
    return "none" if str(named).endswith("Identity") else "sigmoid"
