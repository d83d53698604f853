"""Loads a transformers model, and picks the fastest way to run it that gives its own answers."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from loraplex.kernels.layout import Pool
from loraplex.kernels.probe import TOLERANCE
from loraplex.layers.embedding import Embedding
from loraplex.layers.lm_head import LmHead
from loraplex.layers.sharding import Shard
from loraplex.models.hosted import packed
from loraplex.models.hosted.by_sequence import MODES, SequenceModel
from loraplex.models.hosted.comparison import CHUNKED, LENGTHS, WHOLE, Comparison, fit_logits
from loraplex.models.hosted.inventory import describe, idle_parts
from loraplex.models.hosted.stand_ins import rewire
from loraplex.models.hosted.weights import HostedWeights, matrices
from loraplex.models.protocol import WeightLoader
from loraplex.models.spec import Built, ModelSpec, SequenceState
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError, shown
from loraplex.runtime.parsing import read_object
from loraplex.runtime.paths import ascii_alias

log = logging.getLogger(__name__)

# Whole sequences differ from the plain pass only by rounding, which some models amplify. Their
# error may be so many times the kernels' own tolerance, and a faster way's so many times theirs.
_AMPLIFIED, _MARGIN = 25, 4


@dataclass(frozen=True)
class HostedBuilder:
    """A `ModelBuilder`."""

    auto_class: str
    trust_remote_code: bool

    def build(self, loader: WeightLoader) -> Built:
        with _refusing("transformers cannot load the model"):
            model = self._load(loader.folder, loader.kernels.dtype)
        with torch.no_grad():
            spec = describe(model, self)
            for name in spec.idle_parts:
                model.get_submodule(name).to("meta")
            if spec.lacks_pictures:
                log.warning("this %s model is served for text only", spec.family)
            _move(model, loader.kernels.device)
            if loader.is_lossy:
                _round_as_served(model, spec, loader)
            log.info("comparing the ways to run the model")
            with _refusing("the model fails in transformers"):
                embedding_scale = _embedding_scale(model.get_input_embeddings())
                scale, cap = fit_logits(model, loader.kernels.device)
                comparison = Comparison(model, spec, loader.kernels)
            called = tuple(m for m in spec.torch_modules if m.name in comparison.called)
            spec = replace(spec, torch_modules=called)
            weights = HostedWeights(model, spec, loader.kernels)
            embedding, lm_head = rewire(model, spec, weights, loader.reading(spec, weights))
        ends = replace(embedding, scale=embedding_scale), replace(lm_head, scale=scale, cap=cap)
        with torch.inference_mode():
            return _choose_way(model, spec, comparison, *ends)._replace(base=weights)

    def _load(self, folder: Path, dtype: torch.dtype) -> Any:
        with _without_adapter(folder) as plain, ascii_alias(plain) as alias:
            model, report = getattr(transformers, self.auto_class).from_pretrained(
                alias,
                dtype=dtype,
                attn_implementation="eager",  # the others may skip a cap on the scores
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
            )
        idle = tuple(f"{name}." for name in idle_parts(model))
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith(idle)):
            raise InvalidArgumentError(
                f"the model's weights lack {len(missing)} tensors, such as {missing[0]}. "
                "Check that config.json and the weights are of one model"
            )
        return model.eval().requires_grad_(False)


def read_hosted_spec(folder: Path, trust_remote_code: bool) -> ModelSpec:
    """Builds the model without weights. Raises for one that cannot be hosted."""
    raw = read_object(folder / "config.json")
    builder = HostedBuilder(_auto_class(raw, trust_remote_code), trust_remote_code)
    with (
        _refusing("transformers rejects the model's config"),
        _without_adapter(folder) as plain,
        ascii_alias(plain) as alias,
    ):
        config = transformers.AutoConfig.from_pretrained(alias, trust_remote_code=trust_remote_code)
        with torch.device("meta"):
            model = getattr(transformers, builder.auto_class).from_config(
                config, trust_remote_code=trust_remote_code, attn_implementation="eager"
            )
        return describe(model, builder)


def _auto_class(raw: dict[str, Any], trust_remote_code: bool) -> str:
    kind, classes = str(raw.get("model_type")), [*map(str, raw.get("architectures") or ())]
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    is_remote = "AutoModelForCausalLM" in (raw.get("auto_map") or ())
    if raw.get("quantization_config"):
        raise InvalidArgumentError(
            f"the model's config sets quantization_config to {shown(raw['quantization_config'])}, "
            "which is not implemented"
        )
    if is_remote and trust_remote_code:
        return "AutoModelForCausalLM"
    if not raw.get("is_encoder_decoder"):
        if multimodal and (multimodal in classes or not causal):
            return "AutoModelForImageTextToText"
        if causal and (causal in classes or not classes or is_remote):
            return "AutoModelForCausalLM"
    what = f"the architecture {shown(raw.get('architectures'))} "
    what += f"(model_type {shown(raw.get('model_type'))})"
    if is_remote:
        raise InvalidArgumentError(
            f"{what} needs the code in the model's own repository. If you trust that code, set "
            "--trust-remote-code"
        )
    raise InvalidArgumentError(
        f"{what} is not supported. It is no causal language model in transformers "
        f"{transformers.__version__}"
    )


def _choose_way(
    model: Any, spec: ModelSpec, comparison: Comparison, embedding: Embedding, lm_head: LmHead
) -> Built:
    kernels = lm_head.kernels
    with _refusing("the model fails on Loraplex's layers"):
        plainest = SequenceModel(model, MODES[-1], embedding, lm_head, kernels)
        rounding, _ = comparison.error(plainest, spec, WHOLE)
    if rounding > _AMPLIFIED * TOLERANCE[kernels.dtype]:
        raise InvalidArgumentError(
            f"the model's answers change by {rounding:.2g} on Loraplex's layers, so it is refused"
        )
    tolerance = max(TOLERANCE[kernels.dtype], _MARGIN * rounding)

    try:
        pool = Pool(spec.page_shape(Shard(), kernels.dtype), 1, kernels.device)
        layout = packed.survey(model, kernels, pool, spec.hidden_size)
        way = packed.PackedModel(model, layout, embedding, lm_head, kernels)
        own = replace(
            spec,
            caches=tuple(layout.caches),
            torch_modules=tuple(m for m in spec.torch_modules if m.name in layout.token_axes),
            implementation="transformers, packed",
        )
        if comparison.error(way, own, CHUNKED)[0] <= tolerance:
            return Built(way, own)
        log.info("the model runs by sequence, because its sequences mix when they are packed")
    except Exception as error:  # model code raises anything at inputs that it does not expect
        log.info("the model runs by sequence, because it cannot be packed: %s", _first_line(error))
    if model.config._attn_implementation != "eager":
        model.set_attn_implementation("eager")

    for mode in MODES:
        candidate = SequenceModel(model, mode, embedding, lm_head, kernels)
        try:
            error_size, states = comparison.error(candidate, spec, CHUNKED)
        except Exception as error:
            reason = _first_line(error)
            continue
        if error_size <= tolerance:
            if mode.resumes == "never":
                log.warning("the model's cache gives other answers, so each step is computed anew")
            name = "transformers, by sequence" + ", no cache" * (mode.resumes == "never")
            return Built(candidate, replace(spec, caches=(_state_of(states),), implementation=name))
        reason = f"they differ by {error_size:.2g}"
    raise InvalidArgumentError(
        "the model gives a token other results when later tokens are there, so it is not causal "
        f"({reason})"
    )


def _state_of(states: list[Any]) -> SequenceState:
    """From the sizes of the two sequences, which differ in length."""
    short, long = (state["history"].num_bytes for state in states)
    each = -((short - long) // (LENGTHS[1] - LENGTHS[0]))
    return SequenceState(each, max(0, long - each * LENGTHS[1]))


def _embedding_scale(embedding: Any) -> float:
    """PEFT applies this attribute to its changes too, and nothing else that a subclass does."""
    scale = float(getattr(embedding, "embed_scale", 1))
    token_ids = torch.arange(min(8, embedding.num_embeddings), device=embedding.weight.device)
    if not torch.allclose(embedding(token_ids[None])[0], embedding.weight[token_ids] * scale):
        raise InvalidArgumentError(
            f"the model's {type(embedding).__name__} does more than look up and scale its rows, "
            "which is not implemented"
        )
    return scale


def _move(model: Any, device: torch.device) -> None:
    """As `model.to`, but for the idle parts, which hold no data."""
    model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))


def _round_as_served(model: Any, spec: ModelSpec, loader: WeightLoader) -> None:
    """So that the comparison sees the same weights on both sides."""
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
    for module, weight, _ in matrices(model, spec):
        weight.copy_(loader.round(module, weight))


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """transformers would apply an adapter that lies in the model's own folder."""
    if not (folder / "adapter_config.json").exists():
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="loraplex-") as links:
        for path in folder.iterdir():
            if path.name != "adapter_config.json":
                Path(links, path.name).symlink_to(path.absolute())
        yield Path(links)


@contextmanager
def _refusing(context: str) -> Iterator[None]:
    try:
        yield
    except (LoraplexError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers and model code raise many kinds
        raise InvalidArgumentError(f"{context}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
