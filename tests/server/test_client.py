"""loraplex_client against the real server, over both transports."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.local_server import free_ports
from loraplex_client import (
    Client,
    InvalidArgumentError,
    NotFoundError,
    UnavailableError,
    UnreachableError,
)
from tests.support.engines import GREEDY
from tests.support.server import wait_for
from tests.support.tiny import ADAPTERS, random_prompt
from tests.support.traffic import check_traffic

CHAT = [{"role": "user", "content": "the fox"}]
# With 32 tokens in a step, this takes 1,200 steps.
LONG = {"max_tokens": 300, "n": 128, "ignore_eos": True}


@pytest.mark.parametrize("max_tokens", [1, 9])
def test_generate_takes_each_prompt_form(client, tiny, max_tokens):
    for prompt in ("the fox", CHAT, [7]):
        token_ids = prompt if prompt == [7] else client.tokenize(prompt)
        answer = client.generate(prompt, "full", max_tokens=max_tokens, prompt_logprobs=1, **GREEDY)
        tiny.judge.check("full", token_ids, answer)
        assert answer.text == tiny.tokenizer.decode(answer.token_ids, skip_special_tokens=True)
        assert answer.num_input_tokens == len(token_ids) == len(answer.prompt_logprobs)
        assert [list(entry) for entry in answer.logprobs] == [[t] for t in answer.token_ids]
        assert (answer.finish_reason, len(answer.adapter_digest)) == ("length", 64)


def test_samples_of_unequal_length_come_apart_rightly(client, tiny):
    options = {"n": 4, "seed": 1, "stop_token_ids": list(range(100, 140)), "logprobs": 1}
    samples = client.generate_all([5, 6], "q-v", **options)
    assert [sample.index for sample in samples] == [0, 1, 2, 3]
    assert len({len(sample.token_ids) for sample in samples}) > 1
    pieces = list(client.stream([5, 6], "q-v", **options))
    for sample in samples:
        tiny.judge.check("q-v", [5, 6], sample, greedy=False)
        own = [piece for piece in pieces if piece.index == sample.index]
        assert [token for piece in own for token in piece.token_ids] == sample.token_ids
        assert [piece.finish_reason for piece in own if piece.finish_reason] == ["stop"]
    with pytest.raises(InvalidArgumentError, match="generate_all"):
        client.generate([5], n=2)


def test_text_that_looks_like_framing_survives(client):
    prompt = 'a\u2028b\n\ndata: "\\\0\x85 日本'
    pieces = client.stream(prompt, echo=True, max_tokens=1)
    assert next(pieces).text.startswith(prompt)


def test_async_streams_share_a_batch(server, tiny, scheme):
    requests = [(name, random_prompt(40), 200) for name in [*ADAPTERS, None]]
    check_traffic(server, tiny.judge, requests, scheme=scheme)


def test_threads_share_a_client(client, tiny):
    def ask(name):
        return client.generate([9], name, max_tokens=30, **GREEDY)

    names = [*ADAPTERS, None] * 4
    with ThreadPoolExecutor(len(names)) as pool:
        for name, answer in zip(names, pool.map(ask, names), strict=True):
            tiny.judge.check(name, [9], answer)


def assert_cut_short(client, steps_before):
    wait_for(lambda: client.info()["kv_pages"] == 0)
    info = client.info()
    assert (info["running"], info["waiting"]) == (0, 0)
    assert info["steps"] - steps_before < 1200


def test_closing_a_stream_cancels_only_its_request(client, tiny):
    steps = client.info()["steps"]
    other = client.stream([8], "full", max_tokens=200, **GREEDY)
    count = len(next(other).token_ids)
    with client.stream([5], **LONG) as stream:
        next(stream)
    assert list(stream) == []
    assert count + sum(len(piece.token_ids) for piece in other) == 200
    assert_cut_short(client, steps)


def test_cancelling_a_task_cancels_its_request(server, client, scheme):
    async def run():
        async with server.async_client(scheme) as other:
            started = asyncio.Event()

            async def read():
                async for _ in other.stream([5], **LONG):
                    started.set()

            task = asyncio.create_task(read())
            await started.wait()
            task.cancel()
            await asyncio.to_thread(assert_cut_short, client, steps)

    steps = client.info()["steps"]
    asyncio.run(run())


def test_errors_are_typed(server, client, scheme):
    with pytest.raises(NotFoundError, match=r"^no adapter 'x'$"):
        client.generate("a", "x")
    with pytest.raises(InvalidArgumentError, match="max_tokns"):
        list(client.stream("a", max_tokns=3))
    with pytest.raises(UnavailableError, match="deadline"):
        list(client.stream("a", timeout_s=0.2, **LONG))
    with server.client(scheme, "other") as other, pytest.raises(NotFoundError, match="'other'"):
        other.generate("a")
    for prompt in ([], [2**40], [1.5], b"a", "\ud800"):
        with pytest.raises(InvalidArgumentError):
            client.generate(prompt)


def test_loopback_goes_round_a_proxy(server, scheme, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_ports(1)[0]}")
    with server.client(scheme) as client:
        assert client.is_ready()


def test_an_absent_server_is_unreachable(scheme):
    with Client(f"{scheme}://127.0.0.1:{free_ports(1)[0]}") as client:
        assert not client.is_ready()
        with pytest.raises(UnreachableError, match="no answer from"):
            client.generate("a")


def test_both_clients_ask_the_same_questions(server, client, scheme, tiny):
    async def ask():
        async with server.async_client(scheme) as other:
            answer = await other.generate(
                CHAT, max_tokens=4, temperature=0, cache_salt=f"a{scheme}"
            )
            facts = (await other.info())["context_length"], await other.is_ready()
            return answer, await other.adapters(), await other.tokenize("the fox"), facts

    answer, adapters, token_ids, facts = asyncio.run(ask())
    assert answer == client.generate(CHAT, max_tokens=4, temperature=0, cache_salt=f"b{scheme}")
    assert adapters == client.adapters()
    assert {a["name"]: a["rank"] for a in adapters} == {n: o["r"] for n, (o, _) in ADAPTERS.items()}
    assert (token_ids, facts) == (tiny.tokenizer.encode("the fox"), (320, True))


def test_a_cache_hit_reaches_the_client(client, scheme):
    answers = [client.generate([9] * 40, max_tokens=1, cache_salt=scheme) for _ in range(2)]
    assert [answer.num_cached_tokens for answer in answers] == [0, 32]
