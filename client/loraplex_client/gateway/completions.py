"""Runs a completion or a chat: from what was asked to the bodies that answer it."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from loraplex_client.errors import UnavailableError
from loraplex_client.gateway import offload
from loraplex_client.gateway.body import FieldError
from loraplex_client.gateway.calls import Call
from loraplex_client.gateway.fields import CompletionRequest
from loraplex_client.gateway.replies import ChatReply, Echo, Reply, TextReply
from loraplex_client.gateway.upstream import Destination, Upstream
from loraplex_client.inputs import count_samples
from loraplex_client.results import StreamReader, Tensors, read_completions

_Response = tuple[int, Tensors]  # with the index of its prompt
_MAX_SCORES, _MAX_ECHO_CHARACTERS = 1_000_000, 64 * 2**20
# Of one request, in the engine at a time. Two prompts always are, so that it never runs dry.
_SAMPLES_IN_FLIGHT = 32
# Looking for tool calls costs about as much for a character as JSON does for this many bytes.
TEXT_WEIGHT = 16


async def answer(
    upstream: Upstream, call: Call, asked: CompletionRequest, *, chat: bool
) -> AsyncGenerator[bytes, None]:
    arrival = time.monotonic()
    # All the parts of a request must fall on one side of a split.
    has_parts = asked.echo or len(asked.prompts) > 1
    target = await upstream.aim(asked.model, call, asked.user or (call.id if has_parts else None))
    model = asked.model or target.model
    echoes = [
        await _echo(upstream, target, prompt, asked) for prompt in asked.prompts if asked.echo
    ]
    _check_size(asked, echoes)
    writer = _Writer(ChatReply(asked, model) if chat else TextReply(asked, model, echoes), echoes)
    ask = partial(responses_to, upstream, call, target, asked, arrival)
    width = max(2, _SAMPLES_IN_FLIGHT // max(1, count_samples(asked.options)))
    count = len(asked.prompts)
    async with aclosing(ask(0) if count == 1 else merged(ask, count, width)) as responses:
        async for prompt, tensors in responses:
            size = writer.weigh(prompt, tensors)
            for chunk in await offload.run(size, writer.add, prompt, tensors, size):
                yield chunk
    if last := await offload.run(writer.num_bytes, writer.end):
        yield last


class _Writer:
    """From responses to bodies. A whole answer's choices wait as bytes, which take least room."""

    def __init__(self, reply: Reply, echoes: list[Echo]) -> None:
        self.num_bytes = 0  # that are waiting
        self._reply, self._asked, self._echoes = reply, reply.asked, echoes
        self._num_samples = count_samples(reply.asked.options)
        self._readers = defaultdict[int, StreamReader](lambda: StreamReader(self._num_samples))
        self._choices: dict[int, bytes] = {}

    def weigh(self, prompt: int, tensors: Tensors) -> int:
        """About how many bytes of JSON that response makes."""
        texts = tensors["text_output"]
        size = sum(map(len, tensors.get("logprobs", ()))) + TEXT_WEIGHT * sum(map(len, texts))
        each = sum(map(len, tensors.get("prompt_logprobs", ())))
        return size + len(texts) * (each + (len(self._echoes[prompt].text) if self._echoes else 0))

    def add(self, prompt: int, tensors: Tensors, size: int) -> list[bytes]:
        """The chunks that a stream gets now."""
        dump, chunks = offload.dump if size <= offload.SMALL_BYTES else offload.dump_large, []
        for piece in read_completions(tensors):
            for choice in self._reply.choices(prompt, self._readers[prompt].note(piece)):
                if self._asked.stream:
                    with_usage = self._asked.wants_running_usage
                    chunks.append(dump(self._reply.body([choice], with_usage=with_usage)))
                else:
                    data = self._choices[choice["index"]] = dump(choice)
                    self.num_bytes += len(data)
        return chunks

    def end(self) -> bytes | None:
        for prompt in range(len(self._asked.prompts)):
            self._readers[prompt].end()
        if self._asked.stream and not self._asked.wants_usage:
            return None
        body = self._reply.body([], with_usage=True)
        del body["choices"]
        choices = b",".join(self._choices.pop(index) for index in sorted(self._choices))
        return b'%s,"choices":[%s]}' % (offload.dump(body)[:-1], choices)


def _check_size(asked: CompletionRequest, echoes: list[Echo]) -> None:
    """Refuses too many scores or too much echoed text. The engine sees one prompt at a time."""
    count, num_samples = asked.options["logprobs"], count_samples(asked.options)
    if num_samples * sum(len(echo.text) for echo in echoes) > _MAX_ECHO_CHARACTERS:
        raise FieldError("echo", f"would repeat over {_MAX_ECHO_CHARACTERS} characters in all")
    if asked.shows_prompt_scores and (len(asked.prompts) > 1 or num_samples > 1):
        # A token has at least one byte, or is one id.
        sizes = (
            len(x.encode(errors="replace")) if isinstance(x, str) else len(x) for x in asked.prompts
        )
        if num_samples * sum(sizes) * (asked.options["prompt_logprobs"] + 1) > 4 * _MAX_SCORES:
            raise FieldError(
                "prompt_logprobs", "asks for too many scores. Send fewer prompts at once"
            )
    if count is None or not (echoes or len(asked.prompts) > 1):
        return
    tokens = len(asked.prompts) * asked.options["max_tokens"] + sum(e.num_tokens for e in echoes)
    if (scores := num_samples * tokens * (count + 1)) > _MAX_SCORES:
        raise FieldError(
            "logprobs", f"asks for up to {scores} scores in all, and the limit is {_MAX_SCORES}"
        )


async def _echo(
    upstream: Upstream, target: Destination, prompt: Any, asked: CompletionRequest
) -> Echo:
    async def decode(token_ids: list[int]) -> str:
        size = 8 * len(token_ids)
        return (await upstream.convert(target, "detokenize", size, token_ids=token_ids))["text"]

    text = prompt if isinstance(prompt, str) else await decode(prompt)
    if asked.options["logprobs"] is None:
        return Echo(text, "", 0)
    if isinstance(prompt, str):
        form = {"text": text, "add_special_tokens": asked.options["add_special_tokens"]}
        prompt = (await upstream.convert(target, "tokenize", len(text), **form))["token_ids"]
    return Echo(text, await decode(prompt[:1]), len(prompt), *prompt[:1])


async def responses_to(
    upstream: Upstream,
    call: Call,
    target: Destination,
    asked: CompletionRequest,
    arrival: float,
    index: int,
) -> AsyncGenerator[_Response, None]:
    options = with_time_left(asked.options, time.monotonic() - arrival) if index else asked.options
    # Only the first sample brings the prompt's scores, and the others' echoes need them too.
    stream = asked.stream and not (asked.echo and options.get("prompt_logprobs") is not None)
    responses = await offload.run(
        asked.num_bytes, upstream.generate, target, asked.prompts[index], stream, options
    )
    async with aclosing(call.metered(responses, counts_output=not asked.only_echo)) as metered:
        async for tensors in metered:
            yield index, tensors


def with_time_left(options: dict[str, Any], elapsed: float) -> dict[str, Any]:
    """A prompt's wait for its turn counts towards the request's `timeout_s`."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):  # the engine names a bad one
        if 0 < (timeout := float(options["timeout_s"])) <= elapsed:
            raise UnavailableError(f"the deadline of {timeout:g} s passed (timeout_s)")
        return options | {"timeout_s": timeout - elapsed}
    return options


async def merged(
    call: Callable[[int], AsyncGenerator[_Response, None]], count: int, width: int
) -> AsyncGenerator[_Response, None]:
    """Runs the calls in order, `width` at a time. The first error ends them all."""
    queue: asyncio.Queue[_Response | Exception | None] = asyncio.Queue(width)
    indices = iter(range(count))

    async def pump() -> None:
        try:
            for index in indices:
                async with aclosing(call(index)) as responses:
                    async for response in responses:
                        await queue.put(response)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    tasks = [asyncio.create_task(pump()) for _ in range(min(count, width))]
    try:
        for _ in tasks:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
