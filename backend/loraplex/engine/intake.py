"""Checks a request and makes it ready to run. All of this happens off the engine thread."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from loraplex.adapters.selection import Selection
from loraplex.adapters.store import Claim
from loraplex.engine.assembly import Assembly
from loraplex.engine.prompts import encode_prompt
from loraplex.engine.request import Request
from loraplex.errors import InvalidArgumentError, shown
from loraplex.kernels.layout import PAGE_TOKENS
from loraplex.models.sampling_params import DEFAULT_MAX_TOKENS, SamplingParams, parse_sampling
from loraplex.models.tokenizer import Tokenizer
from loraplex.ranks.resources import worker_pool
from loraplex.settings import format_size

# Each takes about 300 bytes until it is sent.
_MAX_SCORES = 1_000_000


@dataclass(frozen=True)
class Prepared:
    """A request that is known to be sound, and to fit the empty pool."""

    request: Request
    params: SamplingParams  # with max_tokens set
    prompt: list[int]
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    selection: Selection | None
    active_from: int | None  # the first position that gets the adapter's deltas, if any does


def read_sampling(request: Request) -> tuple[dict[str, Any], str]:
    """The checked sampling keys, and the adapter's id. Quick."""
    given = dict(request.sampling)
    name = request.adapter or ""
    for key in ("adapter_id", "lora_name"):
        other = given.pop(key, None)
        if not isinstance(other, str | None):
            raise InvalidArgumentError(f"{key} must be a string, not {shown(other)}")
        if name and other and name != other:
            raise InvalidArgumentError(
                f"adapter_id is {shown(name)} but {key} is {shown(other)}: give one of them"
            )
        name = name or other or ""
    return parse_sampling(given), name


class Intake:
    def __init__(self, assembly: Assembly) -> None:
        self._assembly = assembly
        self._workers = worker_pool("intake", 2)

    def start(
        self,
        request: Request,
        sampling: Mapping[str, Any],
        name: str,
        claim: Claim,
        report: Callable[[Prepared | Exception], None],
    ) -> None:
        """Calls `report` at most once, from another thread. A slow read holds up no worker."""

        def prepare(selection: Selection | Exception | None) -> None:
            try:
                if isinstance(selection, Exception):
                    report(selection)
                else:
                    report(self._prepare(request, sampling, name, selection))
            except Exception as error:
                report(error)

        def resume(selection: Selection | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # closed meanwhile
                self._workers.submit(prepare, selection)

        if name:
            self._workers.submit(self._assembly.adapters.fetch, name, claim, resume)
        else:
            self._workers.submit(prepare, None)

    def close(self) -> None:
        self._assembly.adapters.close()
        self._workers.shutdown(wait=False, cancel_futures=True)

    def _prepare(
        self, request: Request, sampling: Mapping[str, Any], name: str, selection: Selection | None
    ) -> Prepared:
        config = self._assembly.config
        text = selection.text if selection else self._assembly.text
        vocab_size = selection.vocab_size if selection else config.vocab_size
        params = SamplingParams(**{**text.sampling_defaults, **sampling})
        prompt = encode_prompt(text, request, config.context_length)
        owner = f" of adapter {shown(name)}" if name else ""
        _check_vocabulary("the prompt", prompt, vocab_size, owner)
        _check_vocabulary("logit_bias", params.logit_bias, vocab_size, owner)
        _check_vocabulary("stop_token_ids", params.stop_token_ids, vocab_size, owner)

        context = config.context_length
        room = context - len(prompt)
        max_tokens = params.max_tokens or min(max(DEFAULT_MAX_TOKENS, params.min_tokens), room)
        if room < 1:
            raise InvalidArgumentError(
                f"the prompt has {len(prompt)} tokens, which leaves no room to answer in the "
                f"model's context of {context}"
            )
        asked = f"the prompt's {len(prompt)} tokens and max_tokens of {max_tokens}"
        if max_tokens > room:
            raise InvalidArgumentError(f"{asked} exceed the model's context of {context}")
        if params.min_tokens > max_tokens:
            raise InvalidArgumentError(
                f"min_tokens is {params.min_tokens}, above max_tokens of {max_tokens}"
            )
        wanted = ((params.n * max_tokens, params.logprobs), (len(prompt), params.prompt_logprobs))
        scores = sum(tokens * (count + 1) for tokens, count in wanted if count is not None)
        if scores > _MAX_SCORES:
            raise InvalidArgumentError(
                f"logprobs and prompt_logprobs ask for up to {scores} scores in all, and the "
                f"limit is {_MAX_SCORES}. Ask for fewer alternatives, samples or tokens"
            )
        # The last token is never fed back, so it needs no room.
        num_pages = -(-(len(prompt) + max_tokens - 1) // PAGE_TOKENS)
        if selection is not None:
            num_pages += sum(adapter.adaptation.num_pages for adapter, _ in selection.terms)
            asked += f", with adapter {shown(name)},"
        forward = self._assembly.forward
        if num_pages > forward.num_pages:
            page_bytes = forward.pool.page.num_bytes
            raise InvalidArgumentError(
                f"{asked} need {format_size(num_pages * page_bytes)}, and the whole pool "
                f"is {format_size(forward.num_pages * page_bytes)}. Ask for less, or raise --memory"
            )
        return Prepared(
            request,
            replace(params, max_tokens=max_tokens),
            prompt,
            text.tokenizer,
            text.eos_ids(vocab_size),
            selection,
            selection.active_from(prompt) if selection else 0,
        )


def _check_vocabulary(what: str, token_ids: Iterable[int], size: int, owner: str) -> None:
    for token in token_ids:
        if not 0 <= token < size:
            raise InvalidArgumentError(
                f"{what} has the token id {token}, outside the vocabulary{owner} (0 to {size - 1})"
            )
