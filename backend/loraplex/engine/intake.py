"""Checks a request and makes it ready to run. All of this happens off the engine thread."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace

from loraplex.adapters.reader import Adapter
from loraplex.engine.assembly import Assembly
from loraplex.engine.request import Request
from loraplex.engine.resources import worker_pool
from loraplex.errors import InvalidArgumentError, shown
from loraplex.kernels.layout import PAGE_TOKENS
from loraplex.models.sampling_params import DEFAULT_MAX_TOKENS, SamplingParams, parse_sampling
from loraplex.settings import format_size


@dataclass(frozen=True)
class Prepared:
    """A request that is known to be sound, and to fit the empty pool."""

    request: Request
    params: SamplingParams  # with max_tokens set
    prompt: list[int]
    adapter: Adapter | None


class Intake:
    def __init__(self, assembly: Assembly) -> None:
        self._assembly = assembly
        self._workers = worker_pool("intake", 2)

    def read_sampling(self, request: Request) -> tuple[SamplingParams, str]:
        """The sampling keys over the model's defaults, and the adapter's name. Quick."""
        given = dict(request.sampling)
        name, other = request.adapter or "", given.pop("lora_name", None)
        if other is not None and not isinstance(other, str):
            raise InvalidArgumentError(f"lora_name must be a string, not {shown(other)}")
        if name and other and name != other:
            raise InvalidArgumentError(
                f"adapter_id is {shown(name)} but lora_name is {shown(other)}: give one of them"
            )
        values = self._assembly.sampling_defaults | parse_sampling(given)
        return SamplingParams(**values), name or other or ""

    def start(
        self,
        request: Request,
        params: SamplingParams,
        name: str,
        report: Callable[[Prepared | Exception], None],
    ) -> None:
        """Calls `report` once, from another thread. A slow read holds up no other request."""

        def prepare(loaded: Future[Adapter] | None) -> None:
            try:
                report(self._prepare(request, params, name, loaded.result() if loaded else None))
            except Exception as error:
                report(error)

        def fetch() -> None:
            try:
                loading = self._assembly.adapters.fetch(name)
            except Exception as error:
                report(error)
                return
            loading.add_done_callback(prepare)

        self._workers.submit(fetch if name else lambda: prepare(None))

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)
        self._assembly.adapters.close()

    def _prepare(
        self, request: Request, params: SamplingParams, name: str, adapter: Adapter | None
    ) -> Prepared:
        prompt = self._assembly.tokenizer.encode(request)
        self._check_vocabulary("the prompt", prompt)
        self._check_vocabulary("logit_bias", params.logit_bias)
        self._check_vocabulary("stop_token_ids", params.stop_token_ids)

        context = self._assembly.config.context_length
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
        # The last token is never fed back, so it needs no room.
        num_pages = -(-(len(prompt) + max_tokens - 1) // PAGE_TOKENS)
        if adapter is not None:
            num_pages += len(adapter.tiled.pages)
            asked += f", with adapter {shown(name)},"
        pool = self._assembly.runner.pool
        if num_pages > len(pool.pages):
            raise InvalidArgumentError(
                f"{asked} need {format_size(num_pages * pool.page.num_bytes)}, and the whole pool "
                f"is {format_size(pool.pages.nbytes)}. Ask for less, or raise --memory"
            )
        return Prepared(request, replace(params, max_tokens=max_tokens), prompt, adapter)

    def _check_vocabulary(self, what: str, token_ids: Iterable[int]) -> None:
        size = self._assembly.config.vocab_size
        for token in token_ids:
            if not 0 <= token < size:
                raise InvalidArgumentError(
                    f"{what} has the token id {token}, outside the vocabulary (0 to {size - 1})"
                )
