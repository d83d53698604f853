"""Turns an adapter's folder into what the engine runs, using every tensor or refusing it all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path

from loraplex.adapters.peft.base_names import base_warning
from loraplex.adapters.peft.config import AdapterConfig, parse_config
from loraplex.adapters.peft.files import Stamp, content_digest, file_bytes, parse_tensors
from loraplex.adapters.peft.hosted import add_stacked_deltas, read_parameter_edits
from loraplex.adapters.peft.keys import SavedTensors
from loraplex.adapters.peft.layers import LayerChanges
from loraplex.adapters.peft.methods.virtual import PromptTuning, VirtualTokens
from loraplex.adapters.peft.options import MERGE
from loraplex.adapters.peft.readouts import TASK_NAMES, ReadoutReader
from loraplex.adapters.peft.shards import cut_adaptation
from loraplex.adapters.peft.text import TextReader
from loraplex.adapters.peft.tower import read_tower_edit
from loraplex.adapters.peft.vocabulary import VocabularyChanges
from loraplex.kernels.interface import Kernels
from loraplex.layers.adaptation import Adaptation, Feature
from loraplex.layers.sharding import Shard
from loraplex.loading.download import refuse_text_placeholders
from loraplex.loading.weight_files import other_weights
from loraplex.models.protocol import BaseWeights
from loraplex.models.readouts import Tasks
from loraplex.models.spec import ModelSpec
from loraplex.multimodal.tower import TowerEdit
from loraplex.registry.files import CONFIG_FILE, HEAD_FILES, TEXT_FILES, UNREAD_FILES, WEIGHTS_FILES
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import PLACEHOLDER_BYTES, parse_object, refuse_placeholder
from loraplex.runtime.values import format_size
from loraplex.text.tokenizer import TextRules

# A loaded tokenizer takes about this many times the size of its files.
_TOKENIZER_GROWTH = 10
_MAX_CONFIG_BYTES: float = 4 * 2**20
_MAX_TEXT_BYTES = 128 * 2**20


class UnsupportedError(InvalidArgumentError):
    """The config is whole and asks for what cannot be served. No unfinished copy explains it."""


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: str  # of its files' content, which is its identity
    adaptation: Adaptation  # the first rank's
    tower: TowerEdit | None
    text: TextRules
    invocation: tuple[int, ...]  # for activated LoRA
    is_dormant: bool  # an activated LoRA that no prompt activates
    replaces: str | None  # what it does to the base's weights besides adding deltas, if anything
    targets: tuple[str, ...]  # the last parts of the adapted modules' names
    warnings: tuple[str, ...]
    num_bytes: int  # in host memory on all ranks, without its tokenizer
    tokenizer_bytes: int  # 0 for the base model's
    tasks: Tasks | None = None  # if they are not the base model's
    virtual: VirtualTokens | None = None

    @property
    def unmixable(self) -> str | None:
        """Why it is no sum of deltas, if it is not."""
        return "is an activated LoRA" if self.invocation else self.replaces


@dataclass(frozen=True)
class AdapterReader:
    """Safe to call from any thread. The base's weights are read only for DoRA and the like."""

    model_name: str
    model: ModelSpec
    shards: Sequence[Shard]  # one for each rank
    base: Callable[[], BaseWeights]
    kernels: Kernels
    text: TextReader
    readouts: ReadoutReader
    adopt: Callable[[Sequence[Adaptation]], Adaptation] = itemgetter(0)  # see ModelRunner.adopt
    max_bytes: float = math.inf  # of the weights file
    quantize: str | None = None  # the setting

    @cached_property
    def _module_names(self) -> set[str]:
        """Their last parts."""
        every = (self.model.all_modules, self.model.vision_modules, self.model.torch_modules)
        names = {module.name.rpartition(".")[2] for modules in every for module in modules}
        return names | ({"w1", "w2", "w3"} if self.model.experts else set())

    def check_size(self, name: str, size: int) -> None:
        check_size(self.max_bytes, name, size)

    def check_sizes(self, stamp: Stamp) -> None:
        read = (CONFIG_FILE, stamp.weights_file, *TEXT_FILES, *HEAD_FILES)
        for name, file in stamp.items():
            if name in read:
                self.check_size(name, file.size)

    def check_files(self, folder: Path, stamp: Stamp) -> tuple[str, ...]:
        """All that can be told from the files' names and sizes. Returns warnings."""
        if (weights := stamp.weights_file) is None:
            raise InvalidArgumentError(
                f"it has no weights file: none of {', '.join(WEIGHTS_FILES)}. "
                f"{other_weights(folder)}Copy it again, or save it with PEFT's save_pretrained"
            )
        if stamp.weights_bytes <= PLACEHOLDER_BYTES:
            refuse_placeholder((folder / weights).read_bytes(), weights)
        return tuple(
            f"the weights in its {name} are not applied, as in PEFT"
            for name in UNREAD_FILES
            if name in stamp
        )

    def check_config(self, source: bytes) -> tuple[AdapterConfig, tuple[str, ...]]:
        """All that can be told without the weights: the config, and warnings."""
        raw = parse_object(source, CONFIG_FILE)
        try:
            config = parse_config(raw)
        except InvalidArgumentError as error:
            raise UnsupportedError(str(error)) from None
        if config.target_parameters and not self.model.experts:
            raise UnsupportedError(
                f"it sets target_parameters={shown(config.target_parameters)}, which is not "
                f"implemented for a model without experts. {MERGE}"
            )
        if config.invocation and self.model.kind != "decoder":
            raise UnsupportedError("an activated LoRA is implemented only for a causal model")
        targets = config.target_modules
        # A pattern or a full name may be for a wrapped model, which only the weights show.
        ends = {name.rpartition(".")[2] for name in targets} if isinstance(targets, list) else ()
        if ends and not config.target_parameters and self._module_names.isdisjoint(ends):
            known = ", ".join(sorted({m.name.rpartition(".")[2] for m in self.model.projections}))
            embedding = self.model.embedding.name.rpartition(".")[2]
            raise UnsupportedError(
                f"its target_modules {shown(targets)} match no module of this "
                f"{self.model.family} model ({known}, {embedding}, {self.model.head_name}). "
                f"Serve it on its own base model, {shown(config.base_model)}"
            )
        warning = base_warning(config.base_model, self.model_name, self.quantize)
        return config, (*config.warnings, *filter(None, [warning]))

    def read(self, folder: Path, stamp: Stamp) -> Adapter:
        """Raises OSError for a file that cannot be read, and InvalidArgumentError for a bad one."""
        self.check_sizes(stamp)
        source = (folder / CONFIG_FILE).read_bytes()
        config, warnings = self.check_config(source)
        warnings += self.check_files(folder, stamp)
        assert stamp.weights_file is not None
        texts = {name: (folder / name).read_bytes() for name in TEXT_FILES if name in stamp}
        heads = {name: (folder / name).read_bytes() for name in HEAD_FILES if name in stamp}
        task = self.readouts.task_of(config, heads)
        heads = heads if task else {}
        if texts:
            refuse_text_placeholders(folder, "its")
        with self.kernels.spare_cores(1), file_bytes(folder / stamp.weights_file) as data:
            digest = content_digest(
                {CONFIG_FILE: source, "weights": data.numpy(), **texts, **heads}
            )
            saved = SavedTensors(
                parse_tensors(stamp.weights_file, data),
                *(self.model, config.method.KEY_ENDINGS, config.saves, config.ties_weights),
                *(config.method.SHARED_KEYS, self.readouts.modules(task)),
            )
            return self._build(digest, replace(config, task=task), saved, texts, heads, warnings)

    def _build(
        self,
        digest: str,
        config: AdapterConfig,
        saved: SavedTensors,
        texts: dict[str, bytes],
        heads: dict[str, bytes],
        warnings: tuple[str, ...],
    ) -> Adapter:
        layers = LayerChanges(saved, config, self.model, self.base, self.kernels.storage_dtype)
        for module in self.model.modules:
            (layers.add_norm if module.is_norm else layers.add_projection)(module)
        for bank in self.model.experts:
            add_stacked_deltas(bank, saved, config, layers)
        others = self.model.torch_modules
        edits = {m.name: read_parameter_edits(m, saved, config, layers) for m in others}
        parameters = {name: own for name, own in edits.items() if own}
        if parameters:
            layers.features |= Feature.TORCH_MODULES
        generates = self.model.generates and not config.task
        vocabulary = VocabularyChanges(saved, config, self.model, self.base, layers, generates)
        tower = read_tower_edit(saved, config, self.model.vision, self.base, layers)
        readout = self.readouts.read(config.task, heads, saved, layers) if config.task else None
        virtual = None
        if isinstance(config.method, PromptTuning):
            virtual = config.method.take_tokens(saved, self.model)
        layers.replaced += ["has a head"] * bool(readout) + ["has virtual tokens"] * bool(virtual)
        saved.require_all_taken()
        if not layers.adapted and not layers.replaced:
            raise InvalidArgumentError("it would change nothing in this model. Save it again")
        shards = [
            cut_adaptation(self.model, shard, layers, vocabulary, self.kernels)
            for shard in self.shards
        ]
        shards = [replace(shard, parameters=parameters) for shard in shards]

        text = self.text.read(texts)
        size = sum(s.num_bytes + s.tiled.table.nbytes + s.tiled.tile_entries.nbytes for s in shards)
        own_tokenizer = text.tokenizer is not self.text.base.tokenizer
        targets = tuple(sorted({module.name.rpartition(".")[2] for module in layers.adapted}))
        return Adapter(
            digest=digest,
            adaptation=self.adopt(shards),
            tower=tower,
            text=text,
            invocation=config.invocation,
            is_dormant=config.is_dormant,
            replaces=next(iter(layers.replaced), None),
            targets=targets,
            warnings=warnings + vocabulary.warnings,
            num_bytes=size + sum(own.num_bytes for own in (tower, readout, virtual) if own),
            tokenizer_bytes=own_tokenizer * _TOKENIZER_GROWTH * sum(map(len, texts.values())),
            tasks={TASK_NAMES[config.task]: readout} if config.task else None,
            virtual=virtual,
        )


def check_size(max_weights_bytes: float, name: str, size: int) -> None:
    """Of a file that is to be read."""
    limit, remedy = _MAX_CONFIG_BYTES if name == CONFIG_FILE else _MAX_TEXT_BYTES, ""
    if name in WEIGHTS_FILES:
        limit, remedy = max_weights_bytes, " (max_adapter_bytes)"
    if size > limit:
        raise UnsupportedError(
            f"its {name} has {format_size(size)}, and the limit is {format_size(limit)}{remedy}"
        )


def refusal(name: str, reason: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"adapter {shown(name)} is refused: {reason}")
