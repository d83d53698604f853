"""Loads a transformers model, and puts our layers inside it."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from loraplex.models.hosted.comparison import Comparison
from loraplex.models.hosted.ends import embedding_scale, fit_logits, takes_embeddings, token_swaps
from loraplex.models.hosted.inventory import describe
from loraplex.models.hosted.lazy import LazyWeight, LazyWeights
from loraplex.models.hosted.refusals import refusing
from loraplex.models.hosted.stand_ins import rewire
from loraplex.models.hosted.ways import Ways
from loraplex.models.hosted.weights import HostedWeights
from loraplex.models.native import HEADLESS
from loraplex.models.protocol import WeightLoader
from loraplex.models.spec import Built, ModelSpec
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import read_object
from loraplex.runtime.paths import ascii_alias

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HostedBuilder:
    """A `ModelBuilder`."""

    auto_class: str
    trust_remote_code: bool

    def skeleton(self, folder: Path) -> Any:
        """The model without weights."""
        trust = self.trust_remote_code
        with ascii_alias(folder) as alias:
            config = transformers.AutoConfig.from_pretrained(alias, trust_remote_code=trust)
            for own in (config, config.get_text_config(decoder=True)):
                vars(own).pop("quantization_config", None)  # which is ours to follow
            with torch.device("meta"):  # and eager, since the others may skip a cap on the scores
                return getattr(transformers, self.auto_class).from_config(
                    config, trust_remote_code=trust, attn_implementation="eager"
                )

    def open(self, loader: WeightLoader) -> tuple[Any, HostedWeights]:
        """Returns the model without its matrices, and has the loader read those by module."""
        with refusing("transformers cannot load the model"):
            skeleton = self.skeleton(loader.folder)
            weights = HostedWeights(skeleton, loader.spec, loader.stored, loader.original)
            model = weights.load(loader.kernels.dtype)
        loader.read_from(replace(loader.spec, tied_head=weights.is_tied), weights)
        return model, weights

    def widened(self, loader: WeightLoader) -> Any:
        """The plain model for text, with the values that would be served."""
        model, weights = self.open(loader)
        LazyWeights(model, loader).make_real()
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if weights.is_tied and torch.equal(embedding.weight, head.weight):
            head.weight = embedding.weight
        for parameter in model.parameters():  # PEFT may write to an idle part's placeholders
            parameter.data = parameter.data.contiguous()
        return model

    def build(self, loader: WeightLoader) -> Built:
        model, weights = self.open(loader)
        spec, kernels = loader.spec, loader.kernels
        with torch.no_grad():
            lazy = LazyWeights(model, loader)
            for name in spec.idle_parts:
                model.get_submodule(name).to("meta")
            if "pooler" in spec.idle_parts:
                model.pooler = None
            _move(model, kernels.device)

            log.info("comparing the ways to run the model")
            with refusing("the model fails in transformers"):
                scale = embedding_scale(model.get_input_embeddings())
                comparison = Comparison(model, spec, loader)
                logit_scale, cap = fit_logits(comparison.logits) if spec.generates else (1.0, None)
                reader = model.get_encoder() if spec.kind == "encoder-decoder" else model
                swaps = token_swaps(reader, spec.context_length)
                spec = replace(spec, takes_embeddings=takes_embeddings(reader))
            lazy.keep()
            called = tuple(m for m in spec.torch_modules if m.name in comparison.called)
            rewire(model, spec := replace(spec, torch_modules=called), loader)
            embedding, lm_head = loader.embedding_and_head()
            weights.sources.forget()
        embedding = replace(embedding, scale=scale, swaps=swaps)
        lm_head = replace(lm_head, scale=logit_scale, cap=cap)
        loader.group.meet()
        with torch.inference_mode():
            return Ways(model, spec, comparison, embedding, lm_head).choose()


def read_hosted_spec(folder: Path, trust_remote_code: bool) -> ModelSpec:
    """Raises for a model that cannot be hosted."""
    raw = read_object(folder / "config.json")
    builder = HostedBuilder(_auto_class(raw, trust_remote_code), trust_remote_code)
    with refusing("transformers rejects the model's config"):
        return describe(builder.skeleton(folder), builder)


def _auto_class(raw: dict[str, Any], trust_remote_code: bool) -> str:
    kind, classes = str(raw.get("model_type")), [*map(str, raw.get("architectures") or ())]
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    is_remote = "AutoModelForCausalLM" in (raw.get("auto_map") or ())
    if is_remote and trust_remote_code:
        return "AutoModelForCausalLM"
    if trust_remote_code and "AutoModel" in (raw.get("auto_map") or ()):
        return "AutoModel"
    is_headless = bool(classes) and all(name.endswith(HEADLESS) for name in classes)
    if raw.get("is_encoder_decoder"):
        own = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.get(kind)
        # BART's own checkpoints name the class without the head, which is tied.
        if own and {*classes} <= {own, own.replace("ForConditionalGeneration", "Model")}:
            return "AutoModelForSeq2SeqLM"
    elif (
        causal not in classes
        and not raw.get("is_decoder")
        and (kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or (causal and is_headless))
    ):
        return "AutoModel"
    else:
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
        f"{what} is not supported. It is no language model or text encoder in transformers "
        f"{transformers.__version__}"
    )


def _move(model: Any, device: torch.device) -> None:
    """Copies the tensors that hold data, since some are still backed by the checkpoint's files."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not (isinstance(tensor, LazyWeight) or tensor.is_meta):
            tensor.data = tensor.data.to(device, copy=True)
