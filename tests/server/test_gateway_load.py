"""What the gateway does so that no caller holds up another. A stand-in plays Triton, and counts."""

import asyncio
import json
import threading
from collections import Counter

import httpx
import pytest

from loraplex_client import InvalidArgumentError
from loraplex_client.gateway import completions, offload, upstream, wire
from loraplex_client.gateway.app import make_app
from loraplex_client.gateway.offsets import Offsets
from loraplex_client.gateway.options import GatewayOptions
from loraplex_client.http_transport import _Body

SCORE = {"logprob": -1.0, "rank": 1, "decoded_token": "a"}


class Triton:
    def __init__(self):
        self.info = {"model": "org/old", "context_length": 32768, "family": "llama"}
        self.info |= {"vocab_size": 9, "has_chat_template": True, "takes_images": False}
        self.open, self.most, self.timeouts = Counter(), Counter(), []
        self.long_texts_may_end = asyncio.Event()
        self.is_busy = False

    async def index(self):
        return [{"name": "m", "state": "READY"}]

    async def call(self, inputs, model):
        control = json.loads(inputs.get("control", "{}"))
        kind = "long" if len(control.get("text", "")) > 1000 else control.get("op", "generate")
        self.open[kind] += 1
        self.most |= self.open
        if kind == "long":
            await self.long_texts_may_end.wait()
        if kind == "info" and self.is_busy:
            await asyncio.Event().wait()
        for _ in range(5):
            await asyncio.sleep(0)
        self.open[kind] -= 1
        if control:
            answer = self.info | {"adapters": [], "token_ids": [1], "count": 1}
            yield {"text_output": [json.dumps(answer)]}
        else:
            yield self._generate(inputs, json.loads(inputs["sampling_parameters"]))

    def _generate(self, inputs, sampling):
        self.timeouts.append(sampling.get("timeout_s"))
        n, length = sampling.get("n", 1), sampling["max_tokens"]
        tensors = {"text_output": [inputs["text_input"]] * n, "finish_reason": ["length"] * n}
        tensors |= {"num_output_tokens": [length] * n, "token_ids": [1] * n * length, "index": [0]}
        if "logprobs" in sampling:
            tensors["logprobs"] = [json.dumps([{1: SCORE}] * length)] * n
            tensors["token_logprobs"] = [-1.0] * n * length
        digest = {"adapter_digest": [inputs["adapter_id"]]}
        return tensors | digest | {"num_input_tokens": [1], "num_cached_tokens": [0]}


@pytest.fixture
def run(monkeypatch):
    def run(scenario):
        async def main():
            triton = Triton()
            monkeypatch.setattr(upstream, "AsyncGrpcTransport", lambda *_: triton)
            transport = httpx.ASGITransport(make_app(GatewayOptions()))
            async with httpx.AsyncClient(transport=transport, base_url="http://test") as http:
                await scenario(http, triton)

        asyncio.run(main())

    return run


@pytest.mark.parametrize(("n", "width"), [(1, 32), (4, 8), (128, 2)])
def test_few_of_a_requests_prompts_are_in_flight(run, n, width):
    async def scenario(http, triton):
        prompts = [str(number) for number in range(40)]
        reply = await http.post(
            "/v1/completions", json={"prompt": prompts, "n": n, "timeout_s": 900}
        )
        assert [x["text"] for x in reply.json()["choices"]] == [
            x for x in prompts for _ in range(n)
        ]
        assert triton.most["generate"] == width
        assert 0 < triton.timeouts[-1] < triton.timeouts[0] == 900

    run(scenario)


def test_long_texts_take_turns_and_others_go_past_them(run):
    async def scenario(http, triton):
        body = {"prompt": "a" * 495_000}
        flood = asyncio.gather(*(http.post("/tokenize", json=body) for _ in range(8)))
        while triton.open["long"] < 2:
            await asyncio.sleep(0.001)
        assert (await http.post("/tokenize", json={"prompt": "a"})).is_success
        assert (await http.get("/v1/models")).is_success
        triton.long_texts_may_end.set()
        assert all(reply.is_success for reply in await flood)
        assert triton.most["long"] == 2

    run(scenario)


def test_only_large_bodies_and_replies_leave_the_event_loop(run, monkeypatch):
    on_loop = []

    def watch(module, name):
        def watched(*arguments):
            on_loop.append(threading.current_thread() is threading.main_thread())
            return real(*arguments)

        real = getattr(module, name)
        monkeypatch.setattr(module, name, watched)

    watch(wire, "_parse")
    watch(completions, "read_completions")

    async def scenario(http, _):
        await http.post("/v1/completions", json={"prompt": "a", "logprobs": 0})
        large = {"prompt": "a", "user": "u" * 2**17, "logprobs": 0, "max_tokens": 30_000}
        reply = await http.post("/v1/completions", json=large)
        assert reply.json()["choices"][0]["logprobs"]["token_logprobs"] == [-1] * 30_000
        assert on_loop == [True, True, False, False]

    run(scenario)


def test_a_reloaded_models_facts_are_the_new_ones(run):
    async def scenario(http, triton):
        for context in (32768, 512):
            triton.info["context_length"] = context
            tokenized = await http.post("/tokenize", json={"prompt": "a"})
            assert tokenized.json()["max_model_len"] == context
        triton.info |= {"context_length": 64, "model": "org/new"}
        assert (await http.get("/v1/models")).json()["data"][0]["max_model_len"] == 64
        for name, adapter in (("org/new", None), ("org/old", "org/old")):
            reply = await http.post("/v1/completions", json={"model": name, "prompt": "a"})
            assert reply.json()["system_fingerprint"] == adapter

    run(scenario)


def test_a_request_does_not_wait_for_a_busy_models_facts(run, monkeypatch):
    for name, seconds in (("_FRESH", 0), ("_FACTS", 3600), ("_ASK", 3600)):
        monkeypatch.setattr(upstream, f"{name}_SECONDS", seconds)

    async def scenario(http, triton):
        await http.get("/v1/models")
        triton.is_busy = True
        for _ in range(3):
            assert (await http.post("/v1/completions", json={"prompt": "a"})).is_success
        assert triton.open["info"] == 1

    run(scenario)


@pytest.mark.parametrize("value", [{}, [], [[]], {"a": [{"b": [*range(200)], "é": None}], "c": {}}])
def test_large_json_is_read_and_written_as_small_json_is(value):
    assert offload.dump_large(value) == offload.dump(value)
    padded = b"\xef\xbb\xbf" + offload.dump(value) + b"\r\n" * offload.SMALL_BYTES
    assert offload.parse_request(padded) == value


def test_a_body_may_hold_only_so_many_lists(monkeypatch):
    monkeypatch.setattr(offload, "MAX_CONTAINERS", 100)
    with pytest.raises(InvalidArgumentError, match="over 100 lists"):
        offload.parse_request(offload.dump([[]] * offload.SMALL_BYTES))


def test_a_run_of_special_tokens_does_not_widen_the_search_for_ever():
    searched = []

    class Text(str):
        def __radd__(self, other):
            return self

        def find(self, word, start, end):
            searched.append(end - start)
            return super().find(word, start, end)

    placed = Offsets().place(Text("a"), [(0, b"</s>")] * 5000 + [(1, b"a")], last=True)
    assert (placed[-1], len(searched), max(searched) < 5000) == ((1, 0), 5001, True)


@pytest.mark.parametrize(
    ("status", "text"),
    [(400, '{"error": "... Use --http-max-input-size to increase the limit."}'), (413, "<html>")],
)
def test_the_client_explains_a_body_that_is_too_large_for_http(status, text):
    body = _Body(httpx.Response(status))
    with pytest.raises(InvalidArgumentError, match=r"64 MiB .* grpc://"):
        _ = [*body.feed(text.encode()), *body.end()]
