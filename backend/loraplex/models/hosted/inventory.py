"""Lists the modules of a transformers model that an adapter may change. It needs no weights."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from loraplex.layers.modules import ExpertBank, Module, Split, TorchModule
from loraplex.models.hosted.tp_plan import TpPlan
from loraplex.models.native.rope_config import context_length
from loraplex.models.spec import ModelSpec, SequenceState
from loraplex.models.vision import describe_hosted_vision
from loraplex.runtime.errors import InvalidArgumentError

# Subclasses of nn.Linear whose own forward computes the same product.
_PLAIN_SUBCLASSES = ("FalconLinear",)
_NORM, _ROUTER = re.compile("Norm"), re.compile("Router|Gate|Gating")
_LENGTH_KEYS = (
    "max_position_embeddings",
    "max_target_positions",
    "max_seq_len",
    "seq_length",
    "n_positions",
)
# For a model whose config sets no limit, such as one with ALiBi or no attention.
_DEFAULT_CONTEXT = 32768


def describe(model: Any, builder: Any) -> ModelSpec:
    """Its caches are a guess, which the builder corrects once it has run the model."""
    names = {module: name for name, module in model.named_modules()}
    generates = builder.auto_class != "AutoModel"
    embedding, head = _embedding_and_head(model, generates)
    is_pair = builder.auto_class == "AutoModelForSeq2SeqLM"
    idle, plan = () if is_pair else idle_parts(model), TpPlan(model)
    if not generates and getattr(model, "pooler", None):  # it is part of a classifier's head
        idle = ("pooler",)
    modules: list[Module] = []
    banks: list[ExpertBank] = []
    others: list[TorchModule] = []

    def declare(module: Module) -> Module:
        modules.append(module._replace(target=len(modules)))
        return modules[-1]

    for name, module in _adaptable(model, idle):
        if module is head or module is embedding:
            continue
        if is_plain_linear(module):
            out_features, in_features = matrix_of(module).shape
            described = Module(name, "linear", in_features, (out_features,), plan.split(name))
            is_conv = isinstance(module, Conv1D)
            declare(described._replace(has_bias=module.bias is not None, transposed=is_conv))
        elif is_experts(module):
            parts = {key: tuple(map(declare, own)) for key, own in _expert_modules(name, module)}
            ups, downs = parts.values()
            banks.append(ExpertBank(name, len(module.down_proj), ups, downs, tuple(parts)))
        elif shapes := _own_shapes(module):
            is_router = len(shapes.get("weight", ())) == 2 and not isinstance(module, nn.Linear)
            if (_ROUTER if is_router else _NORM).search(type(module).__name__):
                others.append(TorchModule(name, is_router, shapes))
    if not modules:
        raise InvalidArgumentError("the model has no linear module for an adapter to change")
    return ModelSpec(
        family=model.config.model_type,
        builder=builder,
        modules=tuple(modules),
        caches=(SequenceState(4 * embedding.embedding_dim, 0),),
        embedding_name=names[embedding],
        vocab_size=embedding.num_embeddings,
        hidden_size=embedding.embedding_dim,
        context_length=_context_length(model),
        default_targets=(),  # PEFT saves the ones that it chose
        tied_head=head.weight is embedding.weight,
        head_name=names[head] if generates else "lm_head",
        head_has_bias=getattr(head, "bias", None) is not None,
        kind="encoder-decoder" if is_pair else "decoder" if generates else "encoder",
        generates=generates,
        backbone="" if generates else model.base_model_prefix,
        encoded_size=None if generates else getattr(model.config, "hidden_size", None),
        decoder_start=_decoder_start(model) if is_pair else 0,
        embedding_copies=tuple(
            name
            for own, name in names.items()
            if is_pair
            and isinstance(own, nn.Embedding)
            and own is not embedding
            and own.weight is embedding.weight
        ),
        experts=tuple(banks),
        torch_modules=tuple(others),
        idle_parts=idle,
        vision=(vision := describe_hosted_vision(model)),
        tp_heads=plan.heads,
        tp_fault=plan.fault if generates and not is_pair else "has an encoder, which is not split",
        lacks_pictures=not vision
        and ((generates and bool(idle)) or hasattr(model.config, "vision_config")),
        implementation="transformers",
    )


def is_plain_linear(module: nn.Module) -> bool:
    kind = type(module)
    return kind.forward in (nn.Linear.forward, Conv1D.forward) or kind.__name__ in _PLAIN_SUBCLASSES


def is_experts(module: nn.Module) -> bool:
    """Whether it is one of transformers' interchangeable mixtures, with its matrices stacked."""
    return hasattr(module, "is_concatenated") and hasattr(module, "down_proj")


def has_post_norm(experts: Any) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


def matrix_of(module: Any) -> torch.Tensor:
    """A plain linear module's weight, as [out, in]."""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def stack_of(experts: Any, parameter: str) -> torch.Tensor:
    """One of a mixture's parameters, as [experts, out, in]."""
    stack = getattr(experts, parameter)
    return stack.transpose(1, 2) if experts.is_transposed else stack


def idle_parts(model: Any) -> tuple[str, ...]:
    """The towers and connectors of a multimodal model, which no text passes through."""
    if model.config.get_text_config(decoder=True) is model.config or model.base_model is model:
        return ()
    needed = {model.get_input_embeddings(), model.get_output_embeddings()}
    parts = model.base_model.named_children()
    if model.get_input_embeddings() in model.base_model.children():
        return ()  # the language model's own layers are among the parts
    names = (name for name, part in parts if needed.isdisjoint(part.modules()))
    return tuple(f"{model.base_model_prefix}.{name}" for name in names)


def _decoder_start(model: Any) -> int:
    for key in ("decoder_start_token_id", "bos_token_id"):
        if isinstance(token := getattr(model.config, key, None), int):
            return token
    raise InvalidArgumentError("the model's config.json lacks decoder_start_token_id")


def _embedding_and_head(model: Any, generates: bool) -> tuple[Any, Any]:
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings() if generates else embedding
    is_plain = not generates or type(head).forward is nn.Linear.forward
    if not isinstance(embedding, nn.Embedding) or not is_plain:
        raise InvalidArgumentError(
            f"the model's embedding is a {type(embedding).__name__} and its head a "
            f"{type(head).__name__}. Only one Embedding and one Linear are implemented"
        )
    if embedding.weight.shape != head.weight.shape:
        raise InvalidArgumentError(
            f"the model's embedding is {list(embedding.weight.shape)} and its head "
            f"{list(head.weight.shape)}. Only equal shapes are implemented"
        )
    return embedding, head


def _adaptable(model: nn.Module, idle: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Leaves out a module that has several parents, because PEFT wraps it in only one of them."""
    parents = Counter(child for module in model.modules() for child in module.children())
    prefixes = tuple(f"{name}." for name in idle)
    for name, module in model.named_modules():
        if parents[module] == 1 and not f"{name}.".startswith(prefixes):
            yield name, module


def _own_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """Its weight's and bias's. Nothing if it has children with weights."""
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    has_children = any("." in name for name in shapes)
    return {} if has_children else {n: shapes[n] for n in ("weight", "bias") if n in shapes}


def _expert_modules(name: str, experts: Any) -> Iterator[tuple[str, list[Module]]]:
    """Each stacked parameter's modules, named as they were when each expert had its own.

    A fused gate and up matrix is declared as its two halves, even if its rows are interleaved.
    """
    first = ("gate_up_proj", ("gate_proj", "up_proj")) if experts.has_gate else None
    # A rank's half of interleaved rows would not match its columns of the down matrix.
    is_divisible = (experts.is_concatenated or not first) and not has_post_norm(experts)
    for parameter, parts in (first or ("up_proj", ("up_proj",)), ("down_proj", ("down_proj",))):
        count, out_features, in_features = stack_of(experts, parameter).shape
        split = Split("inputs" if parameter == "down_proj" else "outputs")
        shape = (in_features, (out_features // len(parts),), split if is_divisible else Split())
        names = (f"{name}.{expert}.{part}" for expert in range(count) for part in parts)
        yield parameter, [Module(n, "expert", *shape, has_bias=experts.has_bias) for n in names]


def first_position(model: Any) -> int:
    """RoBERTa and its kin count from just after the padding token's id."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def _context_length(model: Any) -> int:
    config = (
        model.config
        if model.config.is_encoder_decoder
        else model.config.get_text_config(decoder=True)
    )
    has_rope = "rope_type" in (getattr(config, "rope_parameters", None) or ())
    if has_rope and hasattr(config, "max_position_embeddings"):
        return context_length(config)
    lengths = (getattr(config, key, None) for key in _LENGTH_KEYS)
    found = next((n for n in lengths if isinstance(n, int) and n > 0), _DEFAULT_CONTEXT)
    return found - first_position(model.base_model)
