"""The OpenAI gateway, through the official package, against the real server."""

import json
from types import SimpleNamespace

import httpx
import openai
import pydantic
import pytest

from tests.support.judge import TOLERANCE
from tests.support.server import gateway_for, wait_for
from tests.support.tiny import CONTEXT, random_prompt

CHAT = [{"role": "user", "content": "the fox"}]
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}
UNITS = {"type": "object", "properties": {"u": {"$ref": "#/$defs/U"}}, "required": ["u"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "w", "parameters": UNITS | {"$defs": {"U": {"enum": ["C", "F"]}}}},
    },
    {"type": "function", "function": {"name": "now"}},
]


@pytest.fixture
def ai(server):
    with server.openai() as client:
        yield client


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.gateway, trust_env=False, timeout=120) as client:
        yield client


def test_models_are_the_base_and_its_adapters(ai):
    cards = {card.id: card for card in ai.models.list()}
    assert set(cards) == {"loraplex", "full", "q-v", "team/mlp", "wide"}
    assert (cards["full"].parent, cards["loraplex"].max_model_len) == ("loraplex", CONTEXT)
    assert ai.models.retrieve("team/mlp").id == "team/mlp"
    assert ai.models.retrieve("loraplex").parent is None
    with pytest.raises(openai.NotFoundError):
        ai.models.retrieve("nobody")


@pytest.mark.parametrize("name", [None, "team/mlp", "full:0.7+q-v:0.3"])
def test_completions_equal_peft(ai, tiny, server, name):
    prompt = random_prompt(40)
    asked = {"model": name or "loraplex", "prompt": prompt, "max_tokens": 9, "logprobs": 2} | GREEDY
    first, again = ai.completions.create(**asked), ai.completions.create(**asked)
    with server.client() as client:
        own = client.generate(prompt, name, max_tokens=9, temperature=0, ignore_eos=True)
    scores = first.choices[0].logprobs
    tiny.judge.check(
        name, prompt, SimpleNamespace(token_ids=own.token_ids, token_logprobs=scores.token_logprobs)
    )
    assert (first.choices[0].text, first.choices[0].finish_reason) == (own.text, "length")
    assert [max(top.values()) for top in scores.top_logprobs] == scores.token_logprobs
    usage = again.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (40, 9, 49)
    assert usage.prompt_tokens_details.cached_tokens == 32


def test_the_base_model_also_answers_to_its_source_and_to_no_name(tiny, http):
    body = {"prompt": "fox", "temperature": 0, "ignore_eos": True}
    replies = [
        http.post("/v1/completions", json=body | name).json()
        for name in ({}, {"model": str(tiny.model)})
    ]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert replies[0]["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_and_samples_with_a_seed(ai, stream):
    def texts(prompt, stream):
        reply = ai.completions.create(model="full", prompt=prompt, n=2, seed=5, stream=stream)
        found = {}
        for choice in (c for chunk in (reply if stream else [reply]) for c in chunk.choices):
            found[choice.index] = found.get(choice.index, "") + choice.text
        return [found[index] for index in range(len(found))]

    assert texts(["the fox", "a dog"], stream) == texts("the fox", False) + texts("a dog", False)
    assert len(set(texts("the fox", stream))) == 2


@pytest.mark.parametrize("prompt", ["the quick fox", [0, 300, 301, 302]])
def test_echo_scores_the_prompt(ai, tiny, prompt):
    ids = tiny.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    reply = ai.completions.create(model="full", prompt=prompt, echo=True, max_tokens=0, logprobs=0)
    (choice,), text = reply.choices, tiny.tokenizer.decode(ids)
    assert choice.text == (prompt if isinstance(prompt, str) else text)
    assert ("".join(choice.logprobs.tokens), reply.usage.completion_tokens) == (text, 0)
    expected, _ = tiny.judge.score("full", ids[:1], ids[1:])
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=TOLERANCE)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", [False, True])
def test_offsets_point_into_the_text(ai, stream, echo):
    asked = {"prompt": "the é fox", "logprobs": 0, "echo": echo, "stop": "the!", "max_tokens": 40}
    reply = ai.completions.create(
        model="full", stream=stream, extra_body={"choice": ["日本 the dog"]}, **asked
    )
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    text = "".join(choice.text for choice in choices)
    tokens, offsets = (
        [x for c in choices for x in getattr(c.logprobs, key)] for key in ("tokens", "text_offset")
    )
    assert text == "the é fox" * echo + "日本 the dog"
    for token, start, end in zip(tokens, offsets, [*offsets[1:], len(text)], strict=True):
        assert "\ufffd" in token or text[start:end] == token.replace("<s>", "")


def test_a_chats_bytes_spell_its_content(ai):
    reply = ai.chat.completions.create(
        model="full", messages=CHAT, logprobs=True, extra_body={"choice": ["日本 é"]}
    )
    assert (
        bytes(byte for x in reply.choices[0].logprobs.content for byte in x.bytes).decode()
        == "日本 é"
    )


def test_chat_streams_what_it_answers_whole(ai, server):
    asked = {"model": "wide", "messages": CHAT, "max_completion_tokens": 12, **GREEDY}
    asked |= {"logprobs": True, "top_logprobs": 3}
    whole = ai.chat.completions.create(**asked)
    with ai.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    with server.client() as client:
        own = client.generate(CHAT, "wide", max_tokens=12, temperature=0, ignore_eos=True)
    for reply in (whole, streamed):
        (choice,) = reply.choices
        assert (choice.message.role, choice.message.content) == ("assistant", own.text)
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * 12
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            own.num_input_tokens,
            12,
        )


def test_a_chat_with_no_limit_may_fill_the_context(ai):
    usage = ai.chat.completions.create(model="loraplex", messages=CHAT, **GREEDY).usage
    assert usage.total_tokens == CONTEXT


def test_stop_and_the_streams_framing(http):
    body = {
        "model": "full",
        "prompt": "a",
        "choice": ["one two three"],
        "stop": ["two"],
        "stream": True,
    }
    reply = http.post("/v1/completions", json=body)
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert (reply.headers["cache-control"], reply.headers["x-accel-buffering"]) == (
        "no-cache",
        "no",
    )
    *events, done, rest = reply.text.split("\n\n")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert ("".join(c["text"] for c in choices), choices[-1]["finish_reason"]) == ("one ", "stop")
    assert (done, rest) == ("data: [DONE]", "")


def test_response_format(ai):
    class Pet(pydantic.BaseModel):
        tame: bool
        legs: int = pydantic.Field(ge=0, le=8)

    reply = ai.chat.completions.parse(model="full", messages=CHAT, response_format=Pet, n=3)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Pet] * 3
    reply = ai.chat.completions.create(
        model="full", messages=CHAT, response_format={"type": "json_object"}, max_tokens=3
    )
    assert reply.choices[0].message.content.startswith("{")


def calls_of(ai, stream, **asked):
    asked = {"model": "full", "messages": CHAT, "tools": TOOLS[1:]} | asked
    if stream:
        with ai.chat.completions.stream(**asked) as events:
            (choice,) = events.until_done().current_completion_snapshot.choices
    else:
        (choice,) = ai.chat.completions.create(**asked).choices
    calls = choice.message.tool_calls or []
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    assert len({call.id for call in calls}) == len(calls)
    return choice.message.content or "", [
        (c.function.name, json.loads(c.function.arguments)) for c in calls
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls(ai, stream):
    named = {"type": "function", "function": {"name": "w"}}
    _, [(name, arguments)] = calls_of(ai, stream, tools=TOOLS[:1], tool_choice=named)
    assert (name, arguments) in [("w", {"u": "C"}), ("w", {"u": "F"})]
    assert calls_of(ai, stream, tool_choice="required", parallel_tool_calls=False) == (
        "",
        [("now", {})],
    )

    # A random model calls nothing by itself, so `choice` puts each format in its mouth.
    call = '<tool_call>\n{"name": "now", "arguments": {"a": 1}}\n</tool_call>'
    for text, options, expected in [
        (f"So{call}\n{call}", {}, ("So", [("now", {"a": 1})] * 2)),
        (f"{call}{call}", {"parallel_tool_calls": False}, ("", [("now", {"a": 1})])),
        ('{"name": "now", "parameters": {}}', {}, ("", [("now", {})])),
        ('{"name": "now"}', {}, ('{"name": "now"}', [])),
        (call, {"tool_choice": "none"}, (call, [])),
    ]:
        assert calls_of(ai, stream, extra_body={"choice": [text]}, **options) == expected


@pytest.mark.parametrize(
    "extra",
    [
        {"$id": "urn:w"},
        {"allOf": [{"properties": {"v": {"const": 1}}, "required": ["v"]}]},
        {"required": ["u", "v"]},
    ],
)
def test_a_forced_call_takes_any_valid_schema_and_outlasts_stop(ai, extra):
    tool = {
        "type": "function",
        "function": {"name": "w", "parameters": TOOLS[0]["function"]["parameters"] | extra},
    }
    reply = ai.chat.completions.create(
        model="full", messages=CHAT, tools=[tool], tool_choice="required", stop='"u', max_tokens=40
    )
    assert reply.choices[0].message.tool_calls[0].function.arguments.startswith('{"u": "')


def test_with_a_format_and_tools_the_answer_is_either(ai):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": [1]}}}
    reply = ai.chat.completions.create(
        model="full",
        messages=CHAT,
        tools=TOOLS[1:],
        response_format=form,
        n=32,
        temperature=50,
        seed=0,
    )
    assert {(c.finish_reason, c.message.content) for c in reply.choices} == {
        ("stop", "[1]"),
        ("tool_calls", None),
    }


def test_a_calls_result_goes_back_in_and_neutral_fields_are_accepted(ai):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": []},
        {"role": "assistant", "content": None},
    ]
    neutral = {"user": "u", "store": False, "stop": [], "logit_bias": {}, "tools": [], "n": 1}
    neutral |= {"modalities": ["text"], "response_format": {"type": "text"}, "seed": None}
    neutral |= {"top_p": 0, "stop": [""], "extra_body": {"best_of": 1, "add_special_tokens": False}}
    reply = ai.chat.completions.create(model="full", messages=messages, max_tokens=1, **neutral)
    assert reply.usage.completion_tokens == 1
    neutral = {"logprobs": False, "add_special_tokens": True, "priority": 0}
    assert (
        ai.completions.create(model="full", prompt="a", extra_body=neutral).choices[0].logprobs
        is None
    )


def test_variables_reach_the_template(ai, http):
    extra = {"chat_template_kwargs": {"mood": "Ho"}}
    tokens = http.post("/tokenize", json={"messages": CHAT, **extra}).json()["tokens"]
    assert (
        http.post("/detokenize", json={"tokens": tokens}).json()["prompt"].startswith("<s>Ho! user")
    )
    reply = ai.chat.completions.create(model="full", messages=CHAT, max_tokens=1, extra_body=extra)
    assert reply.usage.prompt_tokens == len(tokens)


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"stop": "x" * 2**17}, "each prompt"), ({"logprobs": 20, "max_tokens": 300}, "scores")],
    ids=["stop", "logprobs"],
)
def test_limits_count_all_of_a_requests_prompts(http, fields, words):
    reply = http.post("/v1/completions", json={"prompt": ["a"] * 256} | fields)
    assert (reply.status_code, words in reply.text) == (400, True)


def test_tokenize_and_back(http, tiny):
    found = http.post("/tokenize", json={"model": "full", "prompt": "the fox"}).json()
    ids = tiny.tokenizer.encode("the fox")
    assert found == {"tokens": ids, "count": len(ids), "max_model_len": CONTEXT}
    tokens = http.post("/tokenize", json={"messages": CHAT}).json()["tokens"]
    text = http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert text == "<s>user: the fox<end>assistant:"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "words", "param", "code"),
    [
        ({"model": "nobody"}, 404, "no adapter 'nobody'", "model", "model_not_found"),
        ({"temperature": -1}, 400, "temperature must be", None, None),
        ({"max_tokens": 999}, 400, "context of 320", None, "context_length_exceeded"),
        ({"messages": None}, 400, "is required", "messages", None),
        ({"messages": ["hi"]}, 400, "objects", "messages", None),
        ({"temprature": 1}, 400, "not a field", "temprature", None),
        ({"adapter_id": "wide"}, 400, "not a field", "adapter_id", None),
        ({"modalities": ["audio"]}, 400, "implemented only", "modalities", None),
        ({"n": "2"}, 400, "whole number", "n", None),
        ({"tool_choice": "required"}, 400, "needs tools", "tool_choice", None),
        ({"chat_template_kwargs": {"tokenize": True}}, 400, "may not set", None, None),
        ({"regex": "("}, 400, "regex cannot be followed", None, None),
        ({"stop": "\ud800"}, 400, "UTF-8", None, None),
        ({"user": json.loads("[" * 70 + "]" * 70)}, 400, "nested", None, None),
    ],
    ids=lambda value: str(value).encode(errors="replace").decode()[:30],
)
def test_errors_have_openais_form(http, stream, fields, status, words, param, code):
    body = {"model": "full", "messages": CHAT, "stream": stream} | fields
    reply = http.post("/v1/chat/completions", content=json.dumps(body))
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], error["code"]) == (status, param, code)
    assert words in error["message"]


def test_bad_routes_and_bodies(http):
    replies = [
        http.post("/v1/completions", content="{"),
        http.post("/v1/completions", content=iter([b" " * 2**20] * 65)),
        http.get("/v1/completions"),
        http.put("/admin/adapters/x"),
    ]
    assert [reply.status_code for reply in replies] == [400, 413, 405, 404]
    assert all(reply.json()["error"]["message"] for reply in replies)
    assert (
        "access-control-allow-origin"
        not in http.get("/health", headers={"origin": "http://a"}).headers
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_leaves_cancels(server, stream):
    def cancelled():
        return server.metric("requests_total", adapter="q-v", outcome="CANCELLED")

    before = cancelled()
    body = {"model": "q-v", "prompt": [[5], [6]], "n": 128, "max_tokens": 300, "ignore_eos": True}
    with server.raw_post("/v1/completions", body | {"stream": stream}), server.client() as client:
        wait_for(lambda: client.info()["running"] + client.info()["waiting"] > 200)
    wait_for(lambda: cancelled() == before + 2)
    with server.client() as client:
        assert client.info()["kv_pages"] == 0


def test_a_gateway_of_its_own_fronts_a_running_triton(server):
    with (
        gateway_for(server, "--allowed-origins=http://a.test") as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        body, origin = {"model": "x", "prompt": "a"}, "http://a.test"
        reply = http.post("/v1/completions", json=body, headers={"origin": origin})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (404, origin)
        assert http.post("/v1/completions", json={"model": "full", "prompt": "a"}).is_success
        wait_for(lambda: "vllm:num_requests_waiting 0" in http.get("/metrics").text)
        assert "\nnv_inference_count{" in http.get("/metrics").text
