"""Reads a prompt that is not continued: one to classify, to embed, or for an encoder."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from loraplex.inputs.prompts import Prompt, check_length, read_prompt, to_chunks
from loraplex.inputs.request import Request
from loraplex.models.readouts.embedder import Embedder
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import require_utf8
from loraplex.runtime.settings import Settings
from loraplex.text.tokenizer import TextRules, Tokenizer

_MOST_TO_CUT = 200_000  # tokens of a text that is to be truncated


def read_whole_prompt(
    rules: TextRules,
    request: Request,
    settings: Settings,
    sampling: Mapping[str, Any],
    embedder: Embedder | None,
    limit: int,
) -> Prompt:
    """It is cut to `limit` tokens if the request asks for that."""
    tokenizer, cuts = rules.tokenizer, sampling.get("truncate", False)
    if embedder:
        limit = int(min(limit, embedder.max_tokens or tokenizer.max_tokens))
    is_bare = request.add_special_tokens is False
    if is_bare and (embedder or request.text_pair is not None):
        raise InvalidArgumentError("add_special_tokens must be true for an embedding or a pair")
    if (
        is_bare
        or not isinstance(request.text, str)
        or (request.text_pair is None and not request.text)
    ):
        if "prompt_name" in sampling:
            raise InvalidArgumentError("prompt_name goes with a text")
        prompt = read_prompt(rules, request, settings, max(limit, _MOST_TO_CUT) if cuts else limit)
        prompt = replace(prompt, token_ids=prompt.token_ids[: limit if cuts else None])
    else:
        to_chunks(rules, request)
        texts = [request.text, *([] if request.text_pair is None else [request.text_pair])]
        for text in texts:
            require_utf8(text, "the prompt")
            check_length(tokenizer, text, _MOST_TO_CUT if cuts else limit, 0)
        most = limit if cuts else None
        if embedder:
            prompt = _to_embed(tokenizer, embedder, texts[0], sampling.get("prompt_name"), most)
        else:
            token_ids, types, offsets = tokenizer.encode_texts(texts, most)
            prompt = Prompt(token_ids, types=types, offsets=offsets)
        if not prompt.token_ids:
            raise InvalidArgumentError("the prompt is empty")
    if len(prompt.token_ids) > limit:
        raise InvalidArgumentError(
            f"the prompt has {len(prompt.token_ids)} tokens, and the model reads at most {limit}. "
            "Shorten it, or set truncate",
            reason="context_length",
        )
    return prompt


def _to_embed(
    tokenizer: Tokenizer, embedder: Embedder, text: str, name: str | None, limit: int | None
) -> Prompt:
    if name is not None and name not in embedder.prompts:
        names = shown(sorted(embedder.prompts))
        raise InvalidArgumentError(f"there is no prompt named {shown(name)}. The names are {names}")
    lead = embedder.prompts.get(name or embedder.default_prompt or "", "")
    lead, text = (lead.lower(), text.lower()) if embedder.lowers_case else (lead, text)
    if embedder.uses_template:
        return Prompt(_in_template(tokenizer, lead, text, limit))
    token_ids, types, _ = tokenizer.encode_texts([lead + text], limit)
    count = 0
    if lead and not embedder.pools_prompt and (alone := tokenizer.encode(lead, special=True)):
        count = len(alone) - tokenizer.is_named(alone[-1])
    return Prompt(token_ids, types=types, num_unpooled=min(count, len(token_ids) - 1))


def _in_template(tokenizer: Tokenizer, lead: str, text: str, limit: int | None) -> list[int]:
    """A cut keeps the tokens that the template ends every text with."""

    def encode(content: str) -> list[int]:
        chat = [{"role": "system", "content": lead}] * bool(lead)
        chat.append({"role": "user", "content": content})
        rendered = tokenizer.render(chat, None, None, opens_answer=False)
        return tokenizer.encode(rendered, special=False)

    token_ids = encode(text)
    if limit is None or len(token_ids) <= limit:
        return token_ids
    pairs = zip(encode("0")[::-1], encode("a b")[::-1], strict=False)
    ending = [own for own, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][:limit]
    return token_ids[: limit - len(ending)] + ending[::-1]
