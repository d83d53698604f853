"""The Responses and Messages APIs, through their official SDKs, against the real server."""

import asyncio
import json
from itertools import groupby

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openapi_spec_validator import validate

from tests.support.tiny import EOS

UNITS = {"type": "object", "properties": {"u": {"enum": ["C", "F"]}}, "required": ["u"]}
# A random model that ends as soon as it may.
BRIEF = {"temperature": 0, "logit_bias": {EOS: 100}, "min_tokens": 3}
USER = [{"role": "user", "content": "the fox"}]
CLOSE = "</think>"


@pytest.fixture
def ai(operated):
    with operated.openai("all-key") as client:
        yield client


@pytest.fixture
def claude(operated):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(
        base_url=operated.gateway, api_key="all-key", max_retries=0, http_client=http
    ) as client:
        yield client


def stages(events):
    return [name.removeprefix("response.") for name, _ in groupby(event.type for event in events)]


def check_response_events(events):
    """An SDK builds its objects without checking them, so check them here."""
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    for number, event in enumerate(events):
        assert adapter.validate_python(event.to_dict()).sequence_number == number


def prompt_tokens(operated, text):
    return len(operated.tiny.tokenizer.encode(text, add_special_tokens=False))


def test_responses_stream_a_call_and_take_its_result(operated, ai):
    tools = [{"type": "function", "name": "w", "parameters": UNITS, "strict": False}]
    asked = {"model": "agent", "tools": tools, "extra_body": BRIEF, "store": True}
    events = [
        *ai.responses.create(
            **asked, input="a", instructions="b", tool_choice="required", stream=True
        )
    ]
    check_response_events(events)
    assert stages(events) == [
        *("created", "in_progress", "output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done", "completed"),
    ]
    (call,) = (first := events[-1].response).output
    assert (call.name, json.loads(call.arguments).keys()) == ("w", {"u"})
    assert call.arguments == "".join(getattr(event, "delta", "") for event in events)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "21"}
    events = [
        *ai.responses.create(**asked, input=[result], previous_response_id=first.id, stream=True)
    ]
    check_response_events(events)
    assert stages(events)[2:] == [
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]
    whole = ai.responses.create(**asked, input=[{"role": "user", "content": "a"}, call, result])
    Response.model_validate(whole.to_dict())
    assert whole.output_text == events[-1].response.output_text != ""
    counts = {response.usage.input_tokens for response in (whole, events[-1].response)}
    assert counts == {prompt_tokens(operated, "1user:a;assistant:w;tool:21;")}


def test_a_stored_response_is_only_its_tenants_and_only_on_request(operated, ai):
    asked = {
        "model": "q-v",
        "input": "a",
        "max_output_tokens": 1,
        "extra_body": {"ignore_eos": True},
    }
    stored, unstored = ai.responses.create(**asked, store=True), ai.responses.create(**asked)
    assert (stored.status, stored.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert ai.responses.retrieve(stored.id) == stored
    with operated.openai("acme-key") as other:
        for client, response in ((other, stored), (ai, unstored)):
            for action in (client.responses.retrieve, client.responses.delete):
                with pytest.raises(openai.NotFoundError):
                    action(response.id)
            with pytest.raises(openai.NotFoundError, match="store: true"):
                client.responses.create(**asked, previous_response_id=response.id)
    ai.responses.delete(stored.id)
    with pytest.raises(openai.NotFoundError):
        ai.responses.retrieve(stored.id)


def test_responses_think_and_then_follow_the_format(operated, ai):
    class Verdict(pydantic.BaseModel):
        ok: bool

    # Each of the closing tag's tokens is likely once, and in its turn.
    token_ids = operated.tiny.tokenizer.encode(f"a{CLOSE}", add_special_tokens=False)
    bias = [[token_ids[:end], 50 + end] for end in range(2, len(token_ids) + 1)]
    extra = {"sequence_bias": [[token_ids[:1], 30], *bias], "temperature": 0}
    asked = {"model": "agent", "input": "a", "reasoning": {"effort": "low"}, "extra_body": extra}
    with ai.responses.stream(**asked, text_format=Verdict) as stream:
        events, response = [*stream], stream.get_final_response()
    assert "reasoning_text.delta" in stages(events)
    assert (response.output[0].content[0].text, type(response.output_parsed)) == ("a", Verdict)
    assert response.usage.output_tokens_details.reasoning_tokens == len(token_ids)
    check_response_events(
        ai.responses.create(
            **asked, stream=True, max_output_tokens=20, include=["message.output_text.logprobs"]
        )
    )
    again = ai.responses.create(model="agent", input=[*response.output, *USER], extra_body=BRIEF)
    assert again.usage.input_tokens == prompt_tokens(
        operated, f"assistant:a{response.output_text};user:the fox;"
    )


def test_the_agents_sdk_calls_a_tool_in_a_streamed_run(operated):
    import agents

    agents.set_tracing_disabled(True)  # or it would report to its maker
    calls = []

    @agents.function_tool
    def weather(is_celsius: bool) -> str:
        calls.append(is_celsius)
        return "21"

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{operated.gateway}/v1", api_key="all-key", http_client=http
        ) as client:
            extra = BRIEF | {"thinking_token_budget": 2}  # or a random model would think on and on
            settings = agents.ModelSettings(tool_choice="required", extra_body=extra)
            model = agents.OpenAIResponsesModel("agent", client)
            agent = agents.Agent(
                "a", instructions="b", model=model, tools=[weather], model_settings=settings
            )
            result = agents.Runner.run_streamed(agent, "the fox")
            return [
                x.data async for x in result.stream_events() if x.type == "raw_response_event"
            ], result

    events, result = asyncio.run(run())
    second = stages(events).index("created", 1)
    assert (len(calls), bool(result.final_output), "completed" in stages(events)[:second]) == (
        1,
        True,
        True,
    )
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())


def test_messages_think_call_a_tool_and_take_its_result(operated, claude):
    asked = {
        "model": "agent",
        "max_tokens": 99,
        "system": "b",
        "tools": [{"name": "w", "input_schema": UNITS}],
    }
    first = asked | {"messages": USER, "tool_choice": {"type": "any"}, "extra_body": BRIEF}
    first["thinking"] = {"type": "enabled", "budget_tokens": 4}
    events = [*claude.messages.create(**first, stream=True)]
    for event in events:
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event.to_dict())
    block = [f"content_block_{stage}" for stage in ("start", "delta", "stop")]
    assert stages(events) == ["message_start", *block, *block, "message_delta", "message_stop"]
    with claude.messages.stream(**first) as stream:
        streamed = stream.get_final_message()
    whole = anthropic.types.Message.model_validate(claude.messages.create(**first).to_dict())
    thinking, call = streamed.content
    assert (thinking.to_dict(), call.input) == (whole.content[0].to_dict(), whole.content[1].input)
    assert (streamed.stop_reason, call.name, call.input.keys()) == ("tool_use", "w", {"u"})

    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "21"}],
    }
    chat = [
        *USER,
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": [result]},
    ]
    with claude.messages.stream(**asked, messages=chat, extra_body=BRIEF) as stream:
        text, last = "".join(stream.text_stream), stream.get_final_message()
    assert (last.stop_reason, [x.text for x in last.content]) == ("end_turn", [text])
    del asked["max_tokens"]
    count = prompt_tokens(
        operated, f"1system:b;user:the fox;assistant:{thinking.thinking}w;tool:21;"
    )
    assert claude.messages.count_tokens(**asked, messages=chat).input_tokens == count
    assert last.usage.input_tokens + last.usage.cache_read_input_tokens == count


def test_messages_continue_a_prefill_and_name_their_stop_sequence(operated, claude):
    chat = [*USER, {"role": "assistant", "content": "so"}]
    asked = {"model": "agent", "messages": chat, "extra_body": {"choice": ["one two three"]}}
    reply = claude.messages.create(**asked, max_tokens=30, stop_sequences=["x", " two"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "one",
        "stop_sequence",
        " two",
    )
    assert reply.usage.input_tokens == prompt_tokens(operated, "user:the fox;assistant:so")
    assert claude.messages.create(**asked, max_tokens=1).stop_reason == "max_tokens"


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_has_its_thinking_apart_only_on_request(ai, stream):
    def answer(**extra):
        extra["choice"] = [f"<think>hm{CLOSE} yes"]
        reply = ai.chat.completions.create(
            model="full", messages=USER, stream=stream, extra_body=extra
        )
        parts = [x.choices[0].delta for x in reply] if stream else [reply.choices[0].message]
        fields = ("reasoning_content", "content")
        return tuple("".join(getattr(part, name, None) or "" for part in parts) for name in fields)

    assert answer() == ("", f"<think>hm{CLOSE} yes")
    assert answer(separate_reasoning=True) == answer(reasoning_effort="low") == ("hm", "yes")
    assert answer(include_reasoning=False) == ("", "yes")


MESSAGE = {"messages": USER, "max_tokens": 1}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


@pytest.mark.parametrize(
    ("key", "route", "body", "status", "words"),
    [
        (
            "all",
            "responses",
            {"input": "a", "tools": [{"type": "web_search"}]},
            400,
            "'web_search'",
        ),
        ("all", "responses", {"input": "a", "background": True}, 400, "background"),
        ("all", "responses", {"input": [{"type": "mcp_call"}]}, 400, "input[0].type"),
        ("all", "responses", {"input": "a", "temprature": 1}, 400, "temprature"),
        ("all", "responses", {"input": "a", "model": "nobody", "stream": True}, 404, "nobody"),
        (
            "all",
            "responses",
            {
                "input": [
                    {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
                ]
            },
            400,
            "no images",
        ),
        (
            "all",
            "messages",
            MESSAGE | {"messages": [{"role": "user", "content": [PICTURE]}]},
            400,
            "no images",
        ),
        (
            "all",
            "messages",
            MESSAGE | {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            400,
            "bash_2",
        ),
        ("all", "messages", {"messages": USER}, 400, "max_tokens is required"),
        ("all", "messages", MESSAGE | {"model": "nobody", "stream": True}, 404, "not_found_error"),
        ("no", "messages/count_tokens", MESSAGE, 401, "authentication_error"),
        ("all", "files", {}, 404, "POST /v1/responses"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_their_cause_in_each_protocols_form(operated, key, route, body, status, words):
    reply = operated.call(key, f"/v1/{route}", body)
    assert (reply.status_code, words in reply.text) == (status, True), reply.text
    assert reply.json().get("type") == ("error" if route.startswith("messages") else None)


def test_an_error_within_a_stream_is_raised_by_each_sdk(ai, claude):
    fails = {
        "choice": ["abc d"],
        "bad_words_ids": [[token] for token in range(80, 333)],
        "temperature": 0,
    }
    with pytest.raises(openai.APIError, match="banned") as caught:
        list(ai.responses.create(input="a", stream=True, extra_body=fails))
    assert not isinstance(caught.value, openai.APIStatusError)
    stream = claude.messages.create(
        model="full", messages=USER, max_tokens=9, stream=True, extra_body=fails
    )
    with pytest.raises(anthropic.APIStatusError, match="banned"):
        list(stream)


def test_the_openapi_description_is_valid_and_has_every_route(operated):
    validate(description := operated.call("no", "GET /openapi.json").json())
    listed = (
        operated.call("no", "GET /nowhere")
        .json()["error"]["message"]
        .partition("The routes are ")[2]
    )
    paths = description["paths"].items()
    own = {
        f"{method.upper()} {path.format(name='NAME')}" for path, each in paths for method in each
    }
    assert (own, len(own) > 30) == (set(listed.split(", ")), True)
