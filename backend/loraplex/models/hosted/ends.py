"""Finds out what a model's code does around its embedding and its LM head, which we run for it."""

import contextlib
from typing import Any

import torch

from loraplex.models.hosted.inventory import is_plain_linear
from loraplex.runtime.errors import InvalidArgumentError

# Logits that show a scale (the first), a cap (the second), and anything else that is done to them.
_TINY, _HUGE, _SPREAD = 1e-3, 1e9, 30.0
_PROBED_AT_ONCE, _MAX_SWAPS = 512, 16


class _SeenError(Exception):
    """Ends a forward pass that has shown what was wanted."""


def embedding_scale(embedding: Any) -> float:
    """PEFT applies this attribute to its changes too, and nothing else that a subclass does."""
    scale = float(getattr(embedding, "embed_scale", 1))
    token_ids = torch.arange(min(8, embedding.num_embeddings), device=embedding.weight.device)
    if not torch.allclose(embedding(token_ids[None])[0], embedding.weight[token_ids] * scale):
        raise InvalidArgumentError(
            f"the model's {type(embedding).__name__} does more than look up and scale its rows, "
            "which is not implemented"
        )
    return scale


def token_swaps(model: Any, context_length: int) -> tuple[tuple[int, int], ...]:
    """The tokens that it looks up as others, as some do a picture's placeholder."""
    embedding, seen = model.get_input_embeddings(), []

    def note(_: Any, inputs: Any) -> None:
        seen.append(inputs[0].flatten())
        raise _SeenError

    every = torch.arange(embedding.num_embeddings, device=embedding.weight.device)
    with embedding.register_forward_pre_hook(note):
        for token_ids in every.split(min(_PROBED_AT_ONCE, context_length // 2)):
            with contextlib.suppress(_SeenError):
                model(input_ids=token_ids[None].clone())
    found = torch.cat([every[:0], *seen])
    if found.shape != every.shape or (found != every).sum() > _MAX_SWAPS:
        raise InvalidArgumentError(
            "the model does not look up its tokens as they are given, which is not implemented"
        )
    return tuple((token, int(found[token])) for token in every[found != every].tolist())


def takes_embeddings(model: Any) -> bool:
    """Whether embeddings that are given, as PEFT gives virtual tokens, count as its own do."""
    embedding, seen = model.get_input_embeddings(), []
    tables = [own for own in model.modules() if isinstance(own, torch.nn.Embedding)]
    if sum(own.num_embeddings == embedding.num_embeddings for own in tables) > 1:
        return False

    def note(_: Any, inputs: Any) -> None:
        seen.append(inputs[0])
        raise _SeenError

    token_ids = torch.arange(4, 8, device=embedding.weight.device)[None]
    with contextlib.ExitStack() as undo:
        for module in filter(is_plain_linear, model.modules()):
            undo.enter_context(module.register_forward_pre_hook(note))
        for inputs in ({"input_ids": token_ids}, {"inputs_embeds": embedding(token_ids)}):
            with contextlib.suppress(Exception):  # a model may not take them at all
                model(**inputs)
    return len(seen) == 2 and torch.equal(*seen)


def telling_logits(like: torch.Tensor) -> torch.Tensor:
    """To put in place of the LM head's output, for `fit_logits`."""
    given = torch.linspace(-_SPREAD, _SPREAD, like.shape[-1], device=like.device)
    given[:2] = torch.tensor([_TINY, _HUGE])
    return given.expand(like.shape).clone()


def fit_logits(found: torch.Tensor) -> tuple[float, float | None]:
    """Returns the scale and the cap that turn `telling_logits` into that row. Raises if none do."""
    scale, cap, given = float(found[0]) / _TINY, float(found[1]), telling_logits(found)
    is_capped = cap < scale * _HUGE / 2
    expected = (given * scale / cap).tanh() * cap if is_capped else given * scale
    if not torch.allclose(found, expected, rtol=1e-5, atol=1e-5):
        raise InvalidArgumentError(
            "the model changes its logits by more than a scale and a cap, which is not implemented"
        )
    return 1.0 if abs(scale - 1) < 1e-6 else scale, cap if is_capped else None
