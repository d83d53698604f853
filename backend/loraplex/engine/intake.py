"""Checks a request and makes it ready to run. All of this happens off the engine thread."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from loraplex.adapters.cache.host_cache import Lease
from loraplex.adapters.cache.resolver import first_name
from loraplex.adapters.selection import Selection
from loraplex.engine.assembly import Assembly
from loraplex.engine.resident_adapters import needs_of
from loraplex.inputs.chat import with_strict_tools
from loraplex.inputs.pictures import Marks, Pictures, Spans
from loraplex.inputs.prompts import Prompt, read_prompt
from loraplex.inputs.request import Request, is_long
from loraplex.inputs.workers import FairWorkers
from loraplex.kernels.layout import PAGE_TOKENS
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.values import format_size
from loraplex.sampling.params import DEFAULT_MAX_TOKENS, SamplingParams, parse_sampling
from loraplex.text.tokenizer import TextRules, Tokenizer

if TYPE_CHECKING:
    from loraplex.inputs.grammar import Grammars, Guide

# Each takes about 300 bytes until it is sent.
MAX_SCORES = 1_000_000


@dataclass(frozen=True)
class PreparedRequest:
    """A request that is known to be sound, and to fit the empty pool."""

    request: Request
    params: SamplingParams  # with max_tokens set
    prompt: list[int]
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    selection: Selection | None
    active_from: int | None  # the first position that gets the adapter's deltas, if any does
    given: Spans = ()  # the embeddings of the pictures' placeholders
    picture_marks: Marks = ()
    guide: "Guide | None" = None

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return self.selection.names if self.selection else ()


def read_sampling(request: Request) -> tuple[dict[str, Any], str]:
    """The checked sampling keys, and the adapter's id. Quick."""
    given = with_strict_tools(request)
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


def count_scores(params: SamplingParams, prompt_tokens: int, new_tokens: int) -> int:
    wanted = ((params.n * new_tokens, params.logprobs), (prompt_tokens, params.prompt_logprobs))
    return sum(tokens * (count + 1) for tokens, count in wanted if count is not None)


class Intake:
    def __init__(self, assembly: Assembly) -> None:
        self._assembly = assembly
        # Slow work takes a core from the engine, so one tenant gets few threads for it.
        few, many = max(1, assembly.threads // 4), min(8, max(2, assembly.threads // 2))
        self._workers = FairWorkers("intake", 6 + 2 * few, 1 + few)
        self._grammar_workers = FairWorkers("grammar", 2 + few, few)
        # Long texts and pictures have workers of their own, so a short text never waits for them.
        self._long_workers = FairWorkers("long-intake", 1 + few, few)
        self._picture_workers = FairWorkers("pictures", many, many)

    def start(
        self,
        request: Request,
        sampling: Mapping[str, Any],
        name: str,
        lease: Lease,
        report: Callable[[PreparedRequest | Exception], None],
    ) -> None:
        """Calls `report` at most once, from another thread. A slow read holds up no worker."""
        tenant = first_name(name)
        workers = self._long_workers if is_long(request) else self._workers

        def attempt(work: Callable[..., None], *arguments: Any) -> None:
            try:
                if not lease.released:
                    work(*arguments)
            except Exception as error:
                report(error)

        def prepare(selection: Selection | Exception | None) -> None:
            if isinstance(selection, Exception):
                report(selection)
                return
            prompt, pictures = self._read(
                request,
                selection,
                self._assembly.config.context_length,
                sampling.get("cache_salt", ""),
            )
            if pictures is None:
                deliver(self._check(request, sampling, name, selection, prompt.token_ids))
            elif pictures.are_cached:
                finish(selection, pictures)
            else:
                self._picture_workers.submit(tenant, attempt, finish, selection, pictures)

        def finish(selection: Selection | None, pictures: Pictures) -> None:
            token_ids = self._process(pictures, self._assembly.config.context_length)
            prepared = self._check(request, sampling, name, selection, token_ids)
            given, marks = pictures.encode(token_ids, lease, lambda: not lease.released)
            deliver(replace(prepared, given=given, picture_marks=marks))

        def deliver(prepared: PreparedRequest) -> None:
            if prepared.params.is_guided:
                self._grammar_workers.submit(tenant, attempt, lambda: report(self._guide(prepared)))
            else:
                report(prepared)

        def resume(selection: Selection | Exception | None) -> None:
            workers.submit(tenant, attempt, prepare, selection)

        if name:
            self._workers.submit(
                tenant, self._assembly.adapters.fetch, name, lease, resume, request.adapter_patterns
            )
        else:
            resume(None)

    def release(self, lease: Lease) -> None:
        """Call it when the request ends. That also stops whatever is still being done for it."""
        self._assembly.adapters.cache.release(lease)
        if self._assembly.encoder:
            self._assembly.encoder.release(lease)

    def tokenize(self, request: Request) -> list[int]:
        limit = max(100_000, 4 * self._assembly.config.context_length)
        prompt, pictures = self._read(request, self._await_adapter(request), limit)
        return self._process(pictures, limit) if pictures else prompt.token_ids

    def detokenize(self, request: Request) -> str:
        selection, token_ids = self._await_adapter(request), list(request.input_ids or ())
        _check_vocabulary(
            "the list", token_ids, (selection or self._assembly.config).vocab_size, ""
        )
        return self._rules(selection).tokenizer.decode(token_ids, special=True)

    def close(self) -> None:
        self._assembly.adapters.close()
        if self._assembly.encoder:
            self._assembly.encoder.close()
        for workers in (
            self._workers,
            self._long_workers,
            self._picture_workers,
            self._grammar_workers,
        ):
            workers.close()

    def _await_adapter(self, request: Request) -> Selection | None:
        """Waits for it to be read, since it may have its own tokenizer."""
        library, patterns = self._assembly.adapters, request.adapter_patterns
        if not (name := library.canonical(request.adapter, patterns)):
            return None
        lease, outcome = Lease(), Future[Selection | Exception]()
        try:
            library.fetch(name, lease, outcome.set_result, patterns)
            if isinstance(selection := outcome.result(self._assembly.settings.timeout), Exception):
                raise selection
            return selection
        finally:
            self.release(lease)

    @cached_property
    def _grammars(self) -> "Grammars":
        from loraplex.inputs.grammar import Grammars  # `make gpu-check` runs without llguidance

        return Grammars()

    def _guide(self, prepared: PreparedRequest) -> PreparedRequest:
        vocab_size = (prepared.selection or self._assembly.config).vocab_size
        with self._assembly.forward.decoder.kernels.spare_cores(1):
            guide = self._grammars.compile(
                prepared.params, prepared.tokenizer, vocab_size, prepared.eos_ids
            )
        return replace(prepared, guide=guide)

    def _rules(self, selection: Selection | None) -> TextRules:
        return selection.text if selection else self._assembly.text

    def _read(
        self, request: Request, selection: Selection | None, limit: int, salt: str = ""
    ) -> tuple[Prompt, Pictures | None]:
        rules, encoder = self._rules(selection), self._assembly.encoder
        with self._assembly.forward.decoder.kernels.spare_cores(int(is_long(request))):
            prompt = read_prompt(rules, request, self._assembly.settings, limit)
        if not (prompt.pictures and encoder and rules.tokenizer.processor):
            return prompt, None
        return prompt, Pictures(prompt, rules.tokenizer.processor, selection, encoder, salt)

    def _process(self, pictures: Pictures, limit: int) -> list[int]:
        with self._assembly.forward.decoder.kernels.spare_cores(1):
            return pictures.process(limit)

    def _check(
        self,
        request: Request,
        sampling: Mapping[str, Any],
        name: str,
        selection: Selection | None,
        prompt: list[int],
    ) -> PreparedRequest:
        config, text = self._assembly.config, self._rules(selection)
        vocab_size = selection.vocab_size if selection else config.vocab_size
        params = SamplingParams(**{**text.sampling_defaults, **sampling})
        owner = f" of adapter {shown(name)}" if name else ""
        _check_vocabulary("the prompt", prompt, vocab_size, owner)
        _check_vocabulary("logit_bias", params.logit_bias, vocab_size, owner)
        _check_vocabulary("stop_token_ids", params.stop_token_ids, vocab_size, owner)

        context, forward = config.context_length, self._assembly.forward
        room = context - len(prompt)
        adapter_pages = sum(need.num_pages for need in needs_of(selection))
        default = DEFAULT_MAX_TOKENS
        if params.fill_context:
            default = (forward.num_pages - adapter_pages) * PAGE_TOKENS - len(prompt) + 1
            if params.logprobs is not None:
                default = min(default, MAX_SCORES // (params.n * (params.logprobs + 1)))
        max_tokens = params.max_tokens or min(max(default, params.min_tokens, 1), room)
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
        if (scores := count_scores(params, len(prompt), max_tokens)) > MAX_SCORES:
            raise InvalidArgumentError(
                f"logprobs and prompt_logprobs ask for up to {scores} scores in all, and the "
                f"limit is {MAX_SCORES}. Ask for fewer alternatives, samples or tokens"
            )
        # The last token is never fed back, so it needs no room.
        num_pages = adapter_pages + -(-(len(prompt) + max_tokens - 1) // PAGE_TOKENS)
        if selection is not None:
            asked += f", with adapter {shown(name)},"
        if num_pages > forward.num_pages:
            page_bytes = forward.pool.page.num_bytes
            raise InvalidArgumentError(
                f"{asked} need {format_size(num_pages * page_bytes)}, and the whole pool "
                f"is {format_size(forward.num_pages * page_bytes)}. Ask for less, or raise --memory"
            )
        return PreparedRequest(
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
