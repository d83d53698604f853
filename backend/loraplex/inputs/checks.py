"""Checks a request's sampling keys and sizes against the model and the pool."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from loraplex.inputs.chat import with_strict_tools
from loraplex.inputs.request import Request
from loraplex.inputs.tasks import check_task_keys
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.values import format_size
from loraplex.sampling.params import DEFAULT_MAX_TOKENS, SamplingParams, parse_sampling
from loraplex.scheduling.kv_layout import KvLayout
from loraplex.scheduling.scheduler import reach_of

# Each takes about 300 bytes until it is sent.
MAX_SCORES = 1_000_000


class Capacity(NamedTuple):
    """What an engine has room for."""

    context_length: int
    num_pages: int
    page_bytes: int
    layout: KvLayout
    max_batch_tokens: int
    state_pages: int = 0  # that each sequence holds, whatever its length


def read_sampling(request: Request) -> tuple[dict[str, Any], str]:
    """Returns the checked sampling keys and the adapter's id. It is quick on any thread."""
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
    sampling = parse_sampling(given)
    check_task_keys(request, sampling)
    return sampling, name


def count_scores(params: SamplingParams, prompt_tokens: int, new_tokens: int) -> int:
    wanted = ((params.n * new_tokens, params.logprobs), (prompt_tokens, params.prompt_logprobs))
    return sum(tokens * (count + 1) for tokens, count in wanted if count is not None)


def check_vocabulary(what: str, token_ids: Iterable[int], size: int, adapter: str = "") -> None:
    owner = f" of adapter {shown(adapter)}" if adapter else ""
    for token in token_ids:
        if not 0 <= token < size:
            raise InvalidArgumentError(
                f"{what} has the token id {token}, outside the vocabulary{owner} (0 to {size - 1})"
            )


def fit_max_tokens(
    params: SamplingParams,
    prompt_length: int,
    capacity: Capacity,
    adapter: str,
    adapter_pages: int,
    pictures: Iterable[range] = (),
    source_length: int = 0,
) -> int:
    """Returns the request's max_tokens, or the default. Raises if the request could never run.

    The first `source_length` tokens are an encoder's, which has a context of its own.
    """
    context, pool_pages, page_bytes, layout, budget, state_pages = capacity
    fixed_pages, reach = adapter_pages + state_pages, reach_of(budget, pictures)
    room = context - prompt_length + source_length
    if room < 1:
        raise InvalidArgumentError(
            f"the prompt has {prompt_length} tokens, which leaves no room to answer in the "
            f"model's context of {context}",
            reason="context_length",
        )
    default = DEFAULT_MAX_TOKENS
    if params.fill_context:
        default = layout.longest(pool_pages - fixed_pages, reach, 2 * context) - prompt_length + 1
        if params.logprobs is not None:
            default = min(default, MAX_SCORES // (params.n * (params.logprobs + 1)))
    max_tokens = params.max_tokens or min(max(default, params.min_tokens, 1), room)

    asked = f"the prompt's {prompt_length} tokens and max_tokens of {max_tokens}"
    if max_tokens > room:
        raise InvalidArgumentError(
            f"{asked} exceed the model's context of {context}", reason="context_length"
        )
    if params.min_tokens > max_tokens:
        raise InvalidArgumentError(
            f"min_tokens is {params.min_tokens}, above max_tokens of {max_tokens}"
        )
    if (scores := count_scores(params, prompt_length, max_tokens)) > MAX_SCORES:
        raise InvalidArgumentError(
            f"logprobs and prompt_logprobs ask for up to {scores} scores in all, and the "
            f"limit is {MAX_SCORES}. Ask for fewer alternatives, samples or tokens"
        )
    # The last token is never fed back, so it needs no room.
    num_pages = fixed_pages + layout.most_pages(prompt_length + max_tokens - 1, reach)
    if num_pages > pool_pages:
        asked += f", with adapter {shown(adapter)}," if adapter else ""
        raise InvalidArgumentError(
            f"{asked} need {format_size(num_pages * page_bytes)}, and the whole pool "
            f"is {format_size(pool_pages * page_bytes)}. Ask for less, or raise --memory"
        )
    return max_tokens
