"""Turns each form of prompt into chunks, and chunks into token ids and pictures."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from loraplex.inputs.chat import Labelled, chat_chunks, refuse_placeholder
from loraplex.inputs.chunks import TOKENS, Chunk
from loraplex.inputs.request import Request
from loraplex.multimodal.picture import Picture
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.settings import Settings
from loraplex.text.tokenizer import TextRules, Tokenizer

log = logging.getLogger(__name__)

# Long text is counted this many characters at a time. A cut adds a few tokens at most.
_SLICE, _CUT_TOKENS = 32768, 32
_MEDIA_TYPE = re.compile(r"\s*[\w.+-]+/[\w.+*-]+\s*(;.*)?", re.ASCII)


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]  # with a single placeholder for each picture
    pictures: Sequence[Picture] = ()
    placeholder_id: int | None = None
    types: Sequence[int] = ()  # see Encoding
    offsets: Sequence[tuple[int, int]] = ()
    num_unpooled: int = 0  # the first tokens, which an embedding leaves out

    def expand(self, stand_ins: Sequence[list[int]]) -> list[int]:
        """With each picture's placeholder replaced by the tokens that stand for it."""
        each, own = iter(stand_ins), self.placeholder_id
        return [new for old in self.token_ids for new in (next(each) if old == own else (old,))]


def read_prompt(rules: TextRules, request: Request, settings: Settings, limit: int) -> Prompt:
    """Decodes no picture. Text of far more than `limit` tokens is refused before most is read."""
    chunks, special = to_chunks(rules, request)
    special = special if request.add_special_tokens is None else request.add_special_tokens
    tokenizer, processor = rules.tokenizer, rules.tokenizer.processor
    images = [item for item in chunks if not item[0].is_text and item[0].media_type != TOKENS]
    if len(images) > settings.max_images:
        raise InvalidArgumentError(
            f"the prompt has {len(images)} images, and the limit is {settings.max_images} "
            "(max_images)"
        )
    pictures = [Picture(chunk.content(label), label, settings) for chunk, label in images]

    token_ids: list[int] = []
    has_content = bool(pictures)
    for are_tokens, run in groupby(chunks, lambda item: item[0].media_type == TOKENS):
        if are_tokens:
            own = [int(token) for chunk, _ in run for token in chunk.data]
            has_content |= bool(own)
        else:
            # As one text, so that tokens may span chunks, and special tokens are added once.
            text = _join(tokenizer, list(run))
            has_content |= bool(text)
            check_length(tokenizer, text, limit, len(token_ids))
            own = tokenizer.encode(text, special=special)
        token_ids += own
    if not token_ids or not has_content:  # a lone BOS is no prompt either
        raise InvalidArgumentError("the prompt is empty")
    counts = {processor.row_id: 0, processor.placeholder_id: len(pictures)} if processor else {}
    for token, count in counts.items():
        if token_ids.count(token) != count:
            raise InvalidArgumentError(
                f"the prompt has the image placeholder {tokenizer.decode([token], special=True)} "
                f"(token {token}) with no image. Send images as chunks, or in messages"
            )
    return Prompt(token_ids, pictures, processor.placeholder_id if processor else None)


def too_long(limit: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the prompt is too long for the model's context: it has over {limit} tokens",
        reason="context_length",
    )


def to_chunks(rules: TextRules, request: Request) -> tuple[list[Labelled], bool]:
    forms = (request.text, request.input_ids, request.messages, request.chunks)
    if sum(form is not None for form in forms) != 1:
        raise InvalidArgumentError("give exactly one of text_input, input_ids, messages and chunks")
    if request.messages is not None:
        return chat_chunks(rules, request)
    for name in ("tools", "chat_template_kwargs"):
        if getattr(request, name) is not None:
            raise InvalidArgumentError(f"{name} go into the chat template, so they need messages")
    if request.continue_final_message or request.add_generation_prompt is False:
        raise InvalidArgumentError("continue_final_message and add_generation_prompt need messages")
    if request.input_ids is not None:
        return [(Chunk(request.input_ids, TOKENS), "the prompt")], False
    if request.text is not None:
        return [(Chunk(request.text), "the prompt")], True
    return _given_chunks(request.chunks or (), rules.tokenizer.processor is not None), True


def _given_chunks(chunks: Sequence[Chunk], takes_images: bool) -> list[Labelled]:
    kept = []
    for index, chunk in enumerate(chunks):
        label = f"chunks[{index}]"
        if not isinstance(chunk, Chunk):
            raise InvalidArgumentError(f"{label} must be a Chunk")
        if not _MEDIA_TYPE.fullmatch(chunk.media_type) or chunk.media_type == TOKENS:
            raise InvalidArgumentError(
                f"{label} has the type {shown(chunk.media_type)}: give one such as text/plain or "
                "image/png"
            )
        if chunk.is_text or takes_images:
            kept.append((chunk, label))
        else:  # so that one warm-up request suits every model
            log.debug(
                "skipping %s of type %s: the model is text-only", label, shown(chunk.media_type)
            )
    if not takes_images and len(kept) != 1:
        raise InvalidArgumentError(
            f"this model is text-only, so it takes exactly one text chunk, not {len(kept)}"
        )
    return kept


def _join(tokenizer: Tokenizer, chunks: Sequence[Labelled]) -> str:
    texts = [
        refuse_placeholder(tokenizer, chunk.text(label), label) if chunk.is_text else ""
        for chunk, label in chunks
    ]
    if (processor := tokenizer.processor) is None:
        return "".join(texts)
    (opening, closing), margin = processor.marks, processor.margin
    joined = texts.copy()
    for index, (chunk, _) in enumerate(chunks):
        if not chunk.is_text:  # a chat template writes the marks itself, and a caller may
            before, after = ["", *texts][index], [*texts, ""][index + 1]
            marks = (
                ("", "")
                if before.endswith(opening) and after.startswith(closing)
                else (opening, closing)
            )
            joined[index] = margin + processor.placeholder.join(marks) + margin
    return "".join(joined)


def check_length(tokenizer: Tokenizer, text: str, limit: int, count: int) -> None:
    """`count` tokens come before the text."""
    for end in range(_SLICE, len(text), _SLICE):
        if count <= limit:
            count += len(tokenizer.encode(text[end - _SLICE : end], special=False)) - _CUT_TOKENS
    if count > limit:
        raise too_long(limit)
