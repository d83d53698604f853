"""Every field in the openai package's request types is obeyed, changes nothing, or is refused."""

import copy
import typing

import pytest
import typing_extensions
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completion

from loraplex.sampling.params import READERS
from loraplex_client.gateway import fields

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fgh"]
CHAT = {"messages": [{"role": "assistant", "content": "a"}], "tools": TOOLS}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}
NAMED = {"tool_choice": TOOLS[0]}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}


def message(**fields):
    return {"messages": [{"role": "assistant", **fields}]}


TEXT = message(content=[{"type": "text", "text": "a"}])
CALLER = message(tool_calls=[CALL])

# A field's path, without the indices of lists: its class, a value, and more of the request.
# Below a field that is refused or changes nothing, no other field needs a class.
OBEYED, INERT, REFUSED = "obeyed", "inert", "refused"
SHARED = {
    "model": (OBEYED, "m"),
    "frequency_penalty": (OBEYED, 1),
    "presence_penalty": (OBEYED, 1),
    "logit_bias": (OBEYED, {"1": 1}),
    "max_tokens": (OBEYED, 3, {"max_completion_tokens": 5}),
    "n": (OBEYED, 2),
    "seed": (OBEYED, 0),
    "stop": (OBEYED, "x"),
    "stream": (OBEYED, True),
    "stream_options": (OBEYED, {"include_usage": True}),
    "stream_options.include_usage": (OBEYED, True, {"stream_options": {}}),
    "stream_options.include_obfuscation": (REFUSED, True, {"stream_options": {}}),
    "temperature": (OBEYED, 0),
    "top_p": (OBEYED, 0.5),
    "user": (OBEYED, "u"),
}
COMPLETION_FIELDS = SHARED | {
    "prompt": (OBEYED, [1, 2]),
    "best_of": (REFUSED, 2),
    "echo": (OBEYED, True),
    "logprobs": (OBEYED, 0),
    "suffix": (REFUSED, "x"),
}
CHAT_FIELDS = SHARED | {
    "audio": (REFUSED, {"format": "wav", "voice": "ash"}),
    "function_call": (REFUSED, {"name": "f"}),
    "functions": (REFUSED, [{"name": "f"}]),
    "logprobs": (OBEYED, True),
    "max_completion_tokens": (OBEYED, 3, {"max_tokens": 5}),
    "metadata": (INERT, {"a": "b"}),
    "modalities": (REFUSED, ["audio"]),
    "moderation": (REFUSED, {"model": "m"}),
    "parallel_tool_calls": (OBEYED, False),
    "prediction": (INERT, {"type": "content", "content": "a"}),
    "prompt_cache_key": (INERT, "k"),
    "prompt_cache_options": (INERT, {"mode": "explicit", "ttl": "30m"}),
    "prompt_cache_retention": (INERT, "24h"),
    "reasoning_effort": (OBEYED, "high"),
    "safety_identifier": (INERT, "s"),
    "service_tier": (INERT, "flex"),
    "store": (INERT, True),
    "top_logprobs": (OBEYED, 2, {"logprobs": True}),
    "verbosity": (REFUSED, "low"),
    "web_search_options": (REFUSED, {}),
    "messages": (OBEYED, [{"role": "user", "content": "b"}]),
    "messages.role": (OBEYED, "developer"),
    "messages.name": (OBEYED, "ann"),
    "messages.audio": (REFUSED, {"id": "1"}),
    "messages.function_call": (REFUSED, {"name": "f", "arguments": "{}"}),
    "messages.refusal": (OBEYED, "no"),
    "messages.tool_call_id": (OBEYED, "1"),
    "messages.content": (OBEYED, "b"),
    "messages.content.type": (REFUSED, "input_audio", TEXT),
    "messages.content.text": (OBEYED, "b", TEXT),
    "messages.content.refusal": (
        OBEYED,
        "b",
        message(content=[{"type": "refusal", "refusal": ""}]),
    ),
    "messages.content.prompt_cache_breakpoint": (INERT, {"mode": "explicit"}, TEXT),
    "messages.content.input_audio": (REFUSED, {"data": "", "format": "wav"}, TEXT),
    "messages.content.file": (REFUSED, {"file_id": "1"}, TEXT),
    "messages.content.image_url": (OBEYED, {"url": "data:,"}, message(content=[IMAGE])),
    "messages.content.image_url.url": (OBEYED, "data:,", message(content=[IMAGE])),
    "messages.content.image_url.detail": (INERT, "low", message(content=[IMAGE])),
    "messages.tool_calls": (OBEYED, [CALL]),
    "messages.tool_calls.id": (OBEYED, "2", CALLER),
    "messages.tool_calls.type": (REFUSED, "custom", CALLER),
    "messages.tool_calls.custom": (REFUSED, {"name": "f", "input": ""}, CALLER),
    "messages.tool_calls.function": (OBEYED, {"name": "g"}, CALLER),
    "messages.tool_calls.function.name": (OBEYED, "g", CALLER),
    "messages.tool_calls.function.arguments": (OBEYED, '{"a": 1}', CALLER),
    "response_format": (OBEYED, {"type": "json_object"}),
    "response_format.type": (OBEYED, "json_object", {"response_format": {"type": "text"}}),
    "response_format.json_schema": (OBEYED, {"schema": {"const": 1}}, FORMAT),
    "response_format.json_schema.schema": (OBEYED, {"const": 1}, FORMAT),
    "response_format.json_schema.name": (INERT, "y", FORMAT),
    "response_format.json_schema.description": (INERT, "y", FORMAT),
    "response_format.json_schema.strict": (INERT, True, FORMAT),
    "tools": (OBEYED, TOOLS[:1]),
    "tools.type": (REFUSED, "custom"),
    "tools.custom": (REFUSED, {"name": "c"}),
    "tools.function": (OBEYED, {"name": "k"}),
    "tools.function.name": (OBEYED, "k"),
    "tools.function.description": (OBEYED, "d"),
    "tools.function.parameters": (OBEYED, {"type": "object"}),
    "tools.function.strict": (OBEYED, True),
    "tool_choice": (OBEYED, "none"),
    "tool_choice.type": (REFUSED, "custom", NAMED),
    "tool_choice.custom": (REFUSED, {"name": "c"}, NAMED),
    "tool_choice.function": (OBEYED, {"name": "g"}, NAMED),
    "tool_choice.function.name": (OBEYED, "g", NAMED),
    "tool_choice.allowed_tools": (OBEYED, {"mode": "auto", "tools": []}, {"tool_choice": ALLOWED}),
    "tool_choice.allowed_tools.mode": (OBEYED, "required", {"tool_choice": ALLOWED}),
    "tool_choice.allowed_tools.tools": (OBEYED, TOOLS[1:], {"tool_choice": ALLOWED}),
}
ROUTES = {
    "chat": (Chat, CHAT_FIELDS, fields.read_chat, CHAT),
    "completion": (Completion, COMPLETION_FIELDS, fields.read_completion, {"prompt": "a"}),
}


def paths_of(kind, classes, prefix=""):
    if not typing_extensions.is_typeddict(kind):
        return {path for x in typing.get_args(kind) for path in paths_of(x, classes, prefix)}
    found = set()
    for name, member in typing_extensions.get_type_hints(kind).items():
        found.add(path := prefix + name)
        if path in classes and classes[path][0] == OBEYED:
            found |= paths_of(member, classes, f"{path}.")
    return found


def with_field(body, path, value):
    holder = body = copy.deepcopy(body)
    *parents, name = path.split(".")
    for parent in parents:
        holder[parent] = copy.deepcopy(holder[parent])  # parts of the examples are shared
        holder = holder[parent]
        holder = holder[0] if isinstance(holder, list) else holder
    holder[name] = value
    return body


@pytest.mark.parametrize("route", ROUTES)
def test_every_field_of_the_installed_sdk_has_a_class(route):
    kind, classes, *_ = ROUTES[route]
    assert paths_of(kind, classes) == set(classes)


@pytest.mark.parametrize(("route", "path"), [(r, p) for r in ROUTES for p in ROUTES[r][1]])
def test_a_field_behaves_as_its_class_says(route, path):
    _, classes, read, start = ROUTES[route]
    kind, value, *more = classes[path]
    before = start | dict(*more)
    plain, changed = read(fields.Body(before)), fields.Body(with_field(before, path, value))
    if kind == REFUSED:
        with pytest.raises(fields.FieldError) as caught:
            read(changed)
        assert caught.value.field.replace("[0]", "") == path
    else:
        assert (read(changed) == plain) == (kind == INERT)


@pytest.mark.parametrize("path", sorted({x.rpartition(".")[0] for x in CHAT_FIELDS} - {"messages"}))
def test_an_unknown_field_is_named_at_every_depth(path):
    """A message's own are the engine's to judge, since a template may read any."""
    _, _, *more = next(row for x, row in CHAT_FIELDS.items() if x.rpartition(".")[0] == path)
    with pytest.raises(fields.FieldError, match="not a field") as caught:
        fields.read_chat(fields.Body(with_field(CHAT | dict(*more), f"{path}.x".strip("."), 1)))
    assert caught.value.field.replace("[0]", "") == f"{path}.x".strip(".")


def test_a_caller_may_send_every_sampling_key_of_the_engine():
    """Except those that OpenAI's API has its own way to ask for."""
    given = {key: [index] for index, key in enumerate(READERS)}
    for key in ("max_tokens", "fill_context", "n", "logprobs", "prompt_logprobs"):
        del given[key]
    del given["return_prompt_ids"], given["max_values"], given["thinking_budget"]
    del given["separate_thinking"]
    del given["prompt_name"], given["dimensions"]  # which are for embeddings
    options = fields.read_completion(fields.Body({"prompt": "a"} | given)).options
    assert {key: options[key] for key in given} == given


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"tools": TOOLS[:1] * 2}, "tools[1].function.name"),
        (
            {"tools": TOOLS[1:], "tool_choice": ALLOWED},
            "tool_choice.allowed_tools.tools[0].function.name",
        ),
        ({"tools": [{"function": {"name": "f", "strict": True}}], "regex": "a"}, "regex"),
        ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
    ],
)
def test_fields_that_contradict_or_say_nothing_clear(body, field):
    with pytest.raises(fields.FieldError) as caught:
        fields.read_chat(fields.Body(CHAT | body))
    assert caught.value.field == field
