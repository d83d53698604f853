"""Tools, special tokens and error messages at the gateway, against the real server."""

import json
import shutil

import httpx
import openai
import pytest
import transformers

from tests.support.tiny import EOS

CHAT = [{"role": "user", "content": "the fox"}]
UNITS = {
    "properties": {"u": {"enum": ["C", "F"]}},
    "required": ["u"],
    "additionalProperties": False,
}
STRICT = {"type": "function", "function": {"name": "w", "parameters": UNITS, "strict": True}}
NOW = {"type": "function", "function": {"name": "now"}}
OPEN, CALL, CLOSE = "<tool_call>", '{"name": "now", "arguments": {}}', "</tool_call>"


@pytest.fixture(scope="module")
def ids(tiny):
    """Adds `own/caller`, whose tags are special tokens, and `own/plain`, which shows no tools."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.model)
    tokenizer.add_tokens([OPEN, CLOSE], special_tokens=True)
    tokenizer.add_tokens([CALL])
    templates = {
        "caller": "{{ tools | length if tools }}{{ messages[0].content }}",
        "plain": "{{ messages[0].content }}",
    }
    for name, tokenizer.chat_template in templates.items():
        folder = shutil.copytree(tiny.adapters / "q-v", tiny.adapters / ".own" / name)
        tokenizer.save_pretrained(folder)
    own = (tiny.adapters / ".own").rename(tiny.adapters / "own")
    yield {text: tokenizer.convert_tokens_to_ids(text) for text in (OPEN, CALL, CLOSE)}
    shutil.rmtree(own)


@pytest.fixture
def ai(server, ids):
    with server.openai() as client:
        yield client


def saying(ids, *texts, **extra):
    """A random model writes these tokens and ends, as the penalty undoes each one's bias."""
    order = [*(ids[text] for text in texts), EOS]
    bias = {str(token): 100 - 12 * place for place, token in enumerate(order)}
    return {"logit_bias": bias, "temperature": 0, "extra_body": {"repetition_penalty": 4} | extra}


def answer(ai, stream, model="own/caller", **asked):
    reply = ai.chat.completions.create(model=model, messages=CHAT, stream=stream, **asked)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    parts = [choice.delta if stream else choice.message for choice in choices]
    functions = [call.function for part in parts for call in part.tool_calls or ()]
    return (
        "".join(part.content or "" for part in parts),
        [function.name for function in functions if function.name],
        "".join(function.arguments for function in functions),
        choices[-1].finish_reason,
    )


@pytest.mark.parametrize("stream", [False, True])
def test_tags_that_are_special_tokens_make_a_call(ai, ids, stream):
    # After text, JSON with no tags is no call.
    asked = saying(ids | {"a": 67}, "a", OPEN, CALL, CLOSE)
    content, *call = answer(ai, stream, tools=[NOW], **asked)
    assert (len(content), call) == (1, [["now"], "{}", "tool_calls"])


def test_special_tokens_are_in_the_text_only_on_request(ai, ids):
    for extra, text in [
        ({}, CALL),
        ({"skip_special_tokens": False}, OPEN + CALL + CLOSE),
        ({"keep_special_tokens": [CLOSE]}, CALL + CLOSE),
    ]:
        assert answer(ai, False, **saying(ids, OPEN, CALL, CLOSE, **extra))[0] == text


@pytest.mark.parametrize("stream", [False, True])
def test_a_strict_tools_arguments_fit_once_the_model_starts_a_call(ai, ids, stream):
    content, names, arguments, reason = answer(
        ai, stream, tools=[STRICT], **saying(ids, OPEN, CLOSE)
    )
    assert (content, names, reason) == ("", ["w"], "tool_calls")
    assert json.loads(arguments) in ({"u": "C"}, {"u": "F"})


def test_allowed_tools(ai, ids):
    def allow(mode, tool):
        subset = {"mode": mode, "tools": [{"type": "function", "function": {"name": tool}}]}
        choice = {"type": "allowed_tools", "allowed_tools": subset}
        return {"tools": [STRICT, NOW], "tool_choice": choice}

    assert answer(ai, False, **allow("required", "w"), **saying(ids))[1] == ["w"]
    assert answer(ai, False, **allow("auto", "now"), **saying(ids, CALL))[1] == ["now"]
    assert answer(ai, False, **allow("auto", "w"), **saying(ids, CALL))[:2] == (CALL, [])


def test_a_template_that_shows_no_tools_takes_only_a_forced_call(ai):
    with pytest.raises(openai.BadRequestError, match="tools would be ignored"):
        answer(ai, False, "own/plain", tools=[NOW])
    assert answer(ai, False, "own/plain", tools=[NOW], tool_choice="required", **saying(ids))[
        1
    ] == ["now"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_choice_allows_several_calls(ai, stream):
    never_ends = {"tools": [NOW], "logit_bias": {"1": -100, "2": -100}, "max_tokens": 99}
    assert len(answer(ai, stream, tool_choice="required", **never_ends)[1]) > 1
    assert len(answer(ai, stream, tool_choice=NOW, parallel_tool_calls=True, **never_ends)[1]) > 1
    for asked in ({"tool_choice": NOW}, {"tool_choice": "required", "parallel_tool_calls": False}):
        assert answer(ai, stream, **asked, **never_ends) == ("", ["now"], "{}", "tool_calls")


def test_usage_in_every_chunk(ai):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = ai.completions.create(
        model="full",
        prompt="a",
        stream=True,
        stream_options=options,
        extra_body={"ignore_eos": True},
    )
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert (counts == sorted(counts), counts[-2:]) == (True, [16, 16])


def test_errors_name_their_cause(server):
    with httpx.Client(base_url=server.gateway, trust_env=False, timeout=120) as http:
        for reply, status, words in [
            (http.post("/chat/completions"), 404, "POST /v1/chat/completions"),
            (http.get("/tokenize"), 405, "no route GET /tokenize"),
            (http.put("/admin/adapters/x"), 404, "--admin-key"),
            (http.post("/tokenize", headers={"content-encoding": "gzip"}), 415, "uncompressed"),
            (http.post("/v1/completions", content=r'{"prompt": "\ud800"}'), 400, "prompt is not"),
            (http.post("/detokenize", json={"tokens": ["a"]}), 400, "tokens must be"),
        ]:
            assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True)
