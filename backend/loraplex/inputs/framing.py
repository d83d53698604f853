"""Puts around a prompt's own tokens what its adapter and its model need."""

from dataclasses import replace

from loraplex.adapters.peft.methods.virtual import VirtualTokens
from loraplex.adapters.selection import Selection
from loraplex.inputs.prepared import PreparedRequest
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError

# Its own embedding is never used. No model takes it for padding when it counts positions.
_STAND_IN = 3


def virtual_tokens(selection: Selection | None) -> VirtualTokens:
    return (selection and selection.terms[0][0].virtual) or VirtualTokens()


def count_virtual(selection: Selection | None, spec: ModelSpec) -> int:
    """Those that take the first positions. An encoder-decoder's prefix is its decoder's."""
    embeddings, prefix = virtual_tokens(selection)
    rows = embeddings if prefix is None or spec.kind == "encoder-decoder" else prefix
    return 0 if rows is None else len(rows)


def framed(prepared: PreparedRequest, spec: ModelSpec, has_pictures: bool) -> PreparedRequest:
    embeddings, prefix = virtual_tokens(prepared.selection)
    # A model with its own cache keeps a prefix there, where it has no tokens.
    count = 0 if prefix is not None and spec.state else count_virtual(prepared.selection, spec)
    if has_pictures and (count or prefix is not None):
        raise InvalidArgumentError(
            "pictures are not implemented for an adapter with virtual tokens"
        )
    prompt, source_length, whole = [_STAND_IN] * count + prepared.prompt, 0, prepared.pictures
    if spec.kind == "encoder-decoder":
        if prepared.params.prompt_logprobs is not None:
            raise InvalidArgumentError("an encoder-decoder model has no prompt_logprobs")
        prompt, source_length = [*prompt, spec.decoder_start], len(prompt)
    if spec.kind != "decoder":
        whole = (range(len(prompt)),)
    elif count and prefix is not None:  # a prefix is stored beside a token that is computed
        whole = (range(count + 1),)
    return replace(
        prepared,
        prompt=prompt,
        given=() if embeddings is None else [(0, embeddings)],
        pictures=whole,
        num_virtual=count,
        prefix=prefix,
        source_length=source_length,
    )
