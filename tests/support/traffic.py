"""Mixed traffic for a real server."""

import asyncio
from types import SimpleNamespace

from tests.support.engines import GREEDY
from tests.support.server import wait_for


def staggered(server, requests, model="loraplex", scheme="grpc"):
    """Streams each (adapter, prompt, max_tokens) once the one before has its first token."""

    async def ask(client, started, adapter, prompt, max_tokens):
        answer = SimpleNamespace(token_ids=[], token_logprobs=[])
        try:
            async for piece in client.stream(prompt, adapter, max_tokens=max_tokens, **GREEDY):
                started.set()
                answer.token_ids += piece.token_ids
                answer.token_logprobs += piece.token_logprobs
        finally:
            started.set()
        assert len(answer.token_ids) == max_tokens
        return answer

    async def run():
        async with server.async_client(scheme, model) as client, asyncio.TaskGroup() as group:
            tasks = []
            for request in requests:
                started = asyncio.Event()
                tasks.append(group.create_task(ask(client, started, *request)))
                await started.wait()
        return [task.result() for task in tasks]

    return asyncio.run(run())


def check_traffic(server, judge, requests, **where):
    for (adapter, prompt, _), answer in zip(
        requests, staggered(server, requests, **where), strict=True
    ):
        judge.check(adapter, prompt, answer)


def check_mixed_traffic(server, judge, requests, num_adapters, model="loraplex"):
    """Whether requests meet in a step is down to timing, so they are sent until they have."""

    def have_met():
        check_traffic(server, judge, requests, model=model)
        with server.client(model=model) as client:
            return client.info()["most_adapters_in_a_step"] >= num_adapters

    wait_for(have_met, 120)
