"""Reads the files in which sentence-transformers says how a model makes its embeddings."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import Field, StrictInt, StrictStr

from loraplex.adapters.peft.files import parse_tensors
from loraplex.models.readouts.embedder import POOLINGS, Dense, Embedder
from loraplex.registry.files import EMBEDDER_FILE
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import parse_json, parse_object
from loraplex.runtime.validation import ListOf, Rule

Files = Mapping[str, bytes]  # by their paths in the folder

_MODULES = Rule(ListOf[dict[str, Any]], "a list of objects", shows_value=False)
_PROMPTS = Rule(dict[str, StrictStr | None], "an object of strings")
_COUNT = Rule(Annotated[StrictInt, Field(ge=1)] | None, "a whole number from 1")
# Before version 5, each pooling had a flag of its own.
_FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
_FLAGS |= {"weightedmean": "weightedmean_tokens"}
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "Identity": torch.nn.Identity(),
    "Tanh": torch.tanh,
    "ReLU": torch.relu,
    "GELU": torch.nn.functional.gelu,
    "SiLU": torch.nn.functional.silu,
    "Sigmoid": torch.sigmoid,
}
# Options that would change an embedding, with the values that are implemented.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "transformer_task": ("feature-extraction",),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("sentence_embedding", "token_embeddings"),
    "use_residual": (False,),
    **dict.fromkeys(("processing_kwargs", "tokenizer_args", "model_args", "config_args"), ({},)),
    **dict.fromkeys(("processor_kwargs", "model_kwargs", "config_kwargs"), ({},)),
    **dict.fromkeys(("query_length", "document_length", "query_expansion"), ()),
}


def read_object(files: Files, name: str) -> dict[str, Any]:
    return parse_object(files[name], name) if name in files else {}


def makes_embeddings(files: Files) -> bool:
    """A cross-encoder's folder has some of the same files."""
    is_reranker = read_object(files, EMBEDDER_FILE).get("model_type") == "CrossEncoder"
    return not is_reranker and (EMBEDDER_FILE in files or "modules.json" in files)


def message_format(files: Files) -> object:
    """None unless its texts go through the chat template."""
    kinds = read_object(files, "sentence_bert_config.json").get("modality_config")
    own = kinds.get("message") if isinstance(kinds, dict) else None
    return own.get("format", "auto") if isinstance(own, dict) else None


def read_embedder(files: Files, plain: Embedder) -> Embedder:
    """`plain` is for a folder that lists no modules. Its width is the model's."""
    settings, text = _checked(files, EMBEDDER_FILE), _checked(files, "sentence_bert_config.json")
    if settings.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        raise InvalidArgumentError(f"it is a {shown(settings['model_type'])}: not implemented")
    if (form := message_format(files)) not in (None, "flat"):
        raise InvalidArgumentError(f"its message format is {shown(form)}: only flat is implemented")
    embedder = _read_modules(files, plain.width) if "modules.json" in files else plain
    prompts = _PROMPTS("prompts", settings.get("prompts") or {})
    default = settings.get("default_prompt_name")
    if default is not None and str(default) not in prompts:
        raise InvalidArgumentError(
            f"its default_prompt_name {shown(default)} is none of its prompts"
        )
    return replace(
        embedder,
        width=min(
            embedder.width, _COUNT("truncate_dim", settings.get("truncate_dim")) or embedder.width
        ),
        prompts={name: prompt or "" for name, prompt in prompts.items()},
        default_prompt=default,
        max_tokens=_COUNT("max_seq_length", text.get("max_seq_length")),
        lowers_case=text.get("do_lower_case") is True,
        uses_template=form is not None,
    )


def _read_modules(files: Files, width: int) -> Embedder:
    listed = _MODULES("modules.json", parse_json(files["modules.json"], "modules.json"))
    kinds = [str(own.get("type")) for own in listed]
    names = [
        kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        for kind in kinds
    ]
    if names[:2] != ["Transformer", "Pooling"] or {*names[2:]} - {"Dense", "Normalize"}:
        raise InvalidArgumentError(
            f"its modules.json lists {shown(names)}. What is implemented is a Transformer and a "
            "Pooling, followed by Dense and Normalize modules"
        )
    pooling = _checked(files, _require(files, f"{listed[1].get('path')}/config.json"))
    flagged = [name for name in POOLINGS if pooling.get(f"pooling_mode_{_FLAGS.get(name, name)}")]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    modes = tuple(map(str, modes if isinstance(modes, list) else [modes]))
    if not POOLINGS.keys() >= set(modes):
        raise InvalidArgumentError(f"its pooling_mode {shown(modes)} is not implemented")
    width, stages = width * len(modes), list[Dense | None]()
    for name, module in zip(names[2:], listed[2:], strict=True):
        stages.append(
            dense := _read_dense(files, module.get("path"), width) if name == "Dense" else None
        )
        width = len(dense.weight) if dense else width
    return Embedder(modes, width, stages, pools_prompt=pooling.get("include_prompt") is not False)


def _read_dense(files: Files, path: object, width: int) -> Dense:
    config = _checked(files, _require(files, f"{path}/config.json"))
    name = _require(files, f"{path}/model.safetensors")
    tensors = parse_tensors(
        name, torch.frombuffer(bytearray(files[name] or b" "), dtype=torch.uint8)
    )
    weight = tensors.pop("linear.weight", torch.empty(0)).float().clone()
    bias = tensors.pop("linear.bias", torch.zeros(weight.shape[:1])).float().clone()
    if tensors or weight.shape[1:] != (width,) or bias.shape != weight.shape[:1]:
        raise InvalidArgumentError(f"its {name} is not one linear layer with {width} inputs")
    activation = str(config.get("activation_function", "torch.nn.Tanh"))
    if not activation.startswith("torch.") or activation.rpartition(".")[2] not in _ACTIVATIONS:
        raise InvalidArgumentError(
            f"its activation_function {shown(activation)} is not implemented"
        )
    return Dense(weight, bias, _ACTIVATIONS[activation.rpartition(".")[2]])


def _require(files: Files, name: str) -> str:
    if name not in files:
        raise InvalidArgumentError(
            f"its modules.json calls for {shown(name)}, which is missing or has an unusual name. "
            "Save it again with sentence-transformers"
        )
    return name


def _checked(files: Files, name: str) -> dict[str, Any]:
    config = read_object(files, name)
    for key, values in _IMPLEMENTED.items():
        if config.get(key) not in (None, *values):
            raise InvalidArgumentError(
                f"its {name} sets {key} to {shown(config[key])}: not implemented"
            )
    return config
