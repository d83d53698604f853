"""Runs a completion or a chat: from what was asked to the bodies that answer it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from loraplex_client.gateway.access import Caller
from loraplex_client.gateway.fields import Asked, FieldError
from loraplex_client.gateway.replies import ChatReply, Echo, Json, Reply, TextReply
from loraplex_client.gateway.upstream import Target, Upstream
from loraplex_client.inputs import count_samples
from loraplex_client.results import Completion, StreamReader, read_completions

_Piece = tuple[int, Completion]  # with the index of its prompt
_MAX_SCORES = 1_000_000


async def answer(
    upstream: Upstream, caller: Caller, asked: Asked, *, chat: bool
) -> AsyncGenerator[Json, None]:
    target = await upstream.find(asked.model, caller)
    model = asked.model or target.model
    echoes = [
        await _echo(upstream, target, prompt, asked) for prompt in asked.prompts if asked.echo
    ]
    _check_scores(asked, echoes)
    reply: Reply = ChatReply(asked, model) if chat else TextReply(asked, model, echoes)
    calls = [_pieces(upstream, target, asked, index) for index in range(len(asked.prompts))]
    whole: list[Json] = []
    async with aclosing(calls[0] if len(calls) == 1 else _merged(calls)) as pieces:
        async for prompt, piece in pieces:
            for choice in reply.choices(prompt, piece):
                if asked.stream:
                    yield reply.body([choice], with_usage=False)
                else:
                    whole.append(choice)
    if asked.wants_usage or not asked.stream:
        yield reply.body(sorted(whole, key=lambda choice: choice["index"]), with_usage=True)


def _check_scores(asked: Asked, echoes: list[Echo]) -> None:
    """The engine bounds each prompt's, but the answer holds them all, and each sample's echo."""
    count = asked.options["logprobs"]
    if count is None or not (echoes or len(asked.prompts) > 1):
        return
    tokens = len(asked.prompts) * asked.options["max_tokens"] + sum(e.num_tokens for e in echoes)
    if (scores := count_samples(asked.options) * tokens * (count + 1)) > _MAX_SCORES:
        raise FieldError(
            "logprobs", f"asks for up to {scores} scores in all, and the limit is {_MAX_SCORES}"
        )


async def _echo(upstream: Upstream, target: Target, prompt: Any, asked: Asked) -> Echo:
    async def decode(token_ids: list[int]) -> str:
        return (await upstream.ask(target, "detokenize", token_ids=token_ids))["text"]

    text = prompt if isinstance(prompt, str) else await decode(prompt)
    if asked.options["logprobs"] is None:
        return Echo(text, "", 0)
    if isinstance(prompt, str):
        prompt = (await upstream.ask(target, "tokenize", text=prompt))["token_ids"]
    return Echo(text, await decode(prompt[:1]), len(prompt))


async def _pieces(
    upstream: Upstream, target: Target, asked: Asked, index: int
) -> AsyncGenerator[_Piece, None]:
    # Only the first sample brings the prompt's scores, and the others' echoes need them too.
    stream = asked.stream and asked.options.get("prompt_logprobs") is None
    reader = StreamReader(count_samples(asked.options))
    async with aclosing(
        upstream.generate(target, asked.prompts[index], stream, asked.options)
    ) as call:
        async for tensors in call:
            for piece in read_completions(tensors):
                yield index, reader.note(piece)
    reader.end()


async def _merged(calls: list[AsyncGenerator[_Piece, None]]) -> AsyncGenerator[_Piece, None]:
    """The first error ends them all."""
    queue: asyncio.Queue[_Piece | Exception | None] = asyncio.Queue(len(calls))

    async def pump(call: AsyncGenerator[_Piece, None]) -> None:
        try:
            async with aclosing(call):
                async for piece in call:
                    await queue.put(piece)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    tasks = [asyncio.create_task(pump(call)) for call in calls]
    try:
        for _ in tasks:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
