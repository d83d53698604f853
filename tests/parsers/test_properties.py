"""Whatever a parser is given, it returns something sound or raises our own error.

`make fuzz` runs these with fresh seeds and many more examples.
"""

import base64
import contextlib
import dataclasses
import json
import math
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as some

import loraplex_client
from loraplex import InvalidArgumentError, NotFoundError, Settings
from loraplex.adapters.cache.resolver import AdapterResolver
from loraplex.adapters.peft.config import parse_config
from loraplex.inputs.chunks import pair_chunks
from loraplex.launch.config_file import read_config_file
from loraplex.launch.repository import OPTIONS, render_config
from loraplex.launch.server_options import ServerOptions
from loraplex.registry.folder import FolderRegistry
from loraplex.registry.names import first_name
from loraplex.sampling.params import SamplingParams, parse_sampling
from loraplex_client.gateway import fields
from loraplex_client.gateway.answers.syntaxes import SYNTAXES
from loraplex_client.gateway.anthropic import request as messages
from loraplex_client.gateway.responses import request as responses
from tests.support.answers import read_answer

EXAMPLES = int(os.environ.get("LORAPLEX_FUZZ_EXAMPLES", 0))
bounded = settings(
    max_examples=EXAMPLES or 300,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

TEXT = some.text(some.characters(), max_size=12)
WORDS = ["", "1", "-1", "0.5", "nan", "inf", "1e999", "true", "[1]", "{}", "(", "a=b", "\0", "~x"]
WORDS += ["9" * 5000, "\ud800", "q_proj", "all-linear", "LORA", "2GiB", "cpu", "cuda:0"]
SCALARS = some.none() | some.booleans() | some.integers() | some.floats() | TEXT
SCALARS |= some.sampled_from([*WORDS, 10**400, 0, 1, 8])
JSON = some.recursive(
    SCALARS,
    lambda inner: (
        some.lists(inner, max_size=3)
        | some.dictionaries(TEXT | some.sampled_from(WORDS), inner, max_size=3)
    ),
    max_leaves=6,
)
NAMES = ["a", "b c", "x/y", "c++", "v1.0"]


def objects(keys, values=JSON, size=3):
    return some.dictionaries(some.sampled_from(sorted(keys)), values, max_size=size)


def names_of(kind):
    return [field.name for field in dataclasses.fields(kind)]


@pytest.fixture(scope="module")
def resolver(tmp_path_factory):
    root = tmp_path_factory.mktemp("resolver")
    for folder in [*(root / "served" / name for name in NAMES), root / "outside"]:
        folder.mkdir(parents=True)
        (folder / "adapter_config.json").touch()
    return AdapterResolver(FolderRegistry(root / "served"), [], [])


@bounded
@given(objects(names_of(SamplingParams)))
def test_sampling_keys(asked):
    with contextlib.suppress(InvalidArgumentError):
        parsed = parse_sampling(asked)
        assert parse_sampling(parsed) == parsed
        params = SamplingParams(**parsed)
        assert math.isfinite(params.temperature + params.top_p + params.repetition_penalty)
        json.dumps(parsed, allow_nan=False)


@bounded
@given(some.lists(some.sampled_from([*NAMES, *":+-/. e1\0\n", "..", "outside"]) | TEXT, max_size=9))
@example(parts=["\udd00"])
def test_an_adapter_id_never_leaves_the_folder(resolver, parts):
    first_name(adapter_id := "".join(parts))
    with contextlib.suppress(InvalidArgumentError, NotFoundError):
        for name, weight, source, _ in resolver.resolve(adapter_id):
            assert (name in NAMES, source.parent.name in ("served", "x")) == (True, True)
            assert abs(weight) <= 1e6


@bounded
@given(
    some.lists(
        some.tuples(some.sampled_from(NAMES), some.floats(-1e6, 1e6)), min_size=1, max_size=32
    )
)
def test_a_mix_reads_back_as_written(resolver, terms):
    text = "+".join(f"{name}:{weight!r}" for name, weight in terms)
    assert [term[:2] for term in resolver.resolve(text)] == terms
    assert first_name(text) == min(terms)[0]


CONFIG_KEYS = [
    *("r", "lora_alpha", "target_modules", "exclude_modules", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "bias", "use_dora", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "task_type", "peft_type"),
    *("alora_invocation_tokens", "init_lora_weights", "base_model_name_or_path"),
    *("lora_bias", "fan_in_fan_out", "ensure_weight_tying", "lora_parameters"),
    *("fine_tune_type", "num_layers", "unheard_of"),
]


@bounded
@given(objects(CONFIG_KEYS), some.sampled_from([{"peft_type": "LORA"}, {"lora_parameters": {}}]))
def test_adapter_configs(changes, kind):
    with contextlib.suppress(InvalidArgumentError):
        config, module = parse_config(kind | changes), "model.layers.0.self_attn.q_proj"
        rank, scale = config.method._rank_and_scale(module)
        assert rank >= 1
        assert math.isfinite(scale)
        assert {config.targets(module, ["q_proj"]), config.ties_lora} <= {True, False}


TYPES = some.sampled_from(["text/plain", "text/plain;base64", "image/png;base64", "image/*"])


@bounded
@given(
    some.lists(some.binary(max_size=9) | SCALARS, max_size=2) | JSON,
    some.lists(TYPES | SCALARS, max_size=2) | JSON,
)
def test_chunks(data, kinds):
    with contextlib.suppress(InvalidArgumentError):
        for chunk in pair_chunks(data, kinds):
            assert isinstance(chunk.content("it"), bytes)
            assert not chunk.is_text or chunk.text("it").encode() is not None


@bounded
@given(some.binary())
def test_a_base64_chunk_reads_back_as_written(data):
    (chunk,) = pair_chunks([base64.b64encode(data)], ["image/png;base64"])
    assert chunk.content("it") == data


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {as_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return str(value) if isinstance(value, float) else json.dumps("" if value is None else value)


@bounded
@given(
    objects([*names_of(Settings), *OPTIONS, "aliases"], size=2),
    objects(names_of(ServerOptions), size=1),
    some.just(b"") | some.binary(max_size=4),
)
def test_the_toml_file(model, server, damage):
    text = f"server = {as_toml(server)}\n[models]\nm = {as_toml({'model': 'm'} | model)}\n"
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(InvalidArgumentError):
        Path(file.name).write_bytes(text.encode() + damage)
        (read,), options = read_config_file(Path(file.name), {})
        ServerOptions.from_options(options).warnings()
        assert Settings.from_parameters(read.settings.to_parameters()) == read.settings
        assert render_config(read).encode()


BODY_KEYS = [
    *("prompt", "messages", "model", "n", "stop", "max_tokens", "stream", "stream_options"),
    *("logprobs", "top_logprobs", "echo", "tools", "tool_choice", "response_format"),
    *("structured_outputs", "guided_json", "best_of", "suffix"),
]
TOOL = some.builds(
    lambda x: [{"function": {"name": "f", "parameters": x}}], objects(["properties", "$ref"]) | JSON
)


@bounded
@given(objects(BODY_KEYS, JSON | TOOL | some.just("required")))
def test_openai_bodies(changes):
    for read, start in [
        (fields.read_chat, {"messages": [{}]}),
        (fields.read_completion, {"prompt": "a"}),
    ]:
        with contextlib.suppress(loraplex_client.InvalidArgumentError):
            assert read(fields.Body(start | changes)).prompts


@bounded
@given(
    some.lists(
        some.sampled_from(
            [*'{}[]":,;<\\ a', "<tool_call>", "</tool_call>", '"name":"f"', '"arguments":']
        ),
        max_size=14,
    )
)
def test_text_with_no_tool_call_is_never_lost(parts):
    content, calls = read_answer(parts)
    assert calls or content == "".join(parts)


SCRAPS = [
    *'{}[]():=,"<> f1',
    *(
        "<tool_call>",
        "</tool_call>",
        "<function=f>",
        "</function>",
        "<parameter=a>",
        "</parameter>",
    ),
    *("[TOOL_CALLS]f[ARGS]", '{"name":"f","arguments":{}}', "<|tool_call>call:f", "<tool_call|>"),
    *("to=functions.f<|message|>", "<|end|>", "<|tool_call|>", "[f(", "{}", "<arg_key>a</arg_key>"),
]


@bounded
@given(some.lists(some.sampled_from(SCRAPS), max_size=12))
def test_calls_do_not_depend_on_where_the_text_is_cut(parts):
    for name in SYNTAXES:
        whole = read_answer(["".join(parts)], name)
        assert read_answer(parts, name) == read_answer("".join(parts), name) == whole


PROTOCOL_KEYS = [
    *("input", "messages", "system", "tools", "tool_choice", "text", "reasoning", "thinking"),
    *("output_config", "include", "stop_sequences", "instructions", "metadata", "store"),
]
ITEM_TYPES = [
    "message",
    "function_call",
    "reasoning",
    "function",
    "tool_use",
    "tool_result",
    "image",
]
ITEM = objects(["type", "role", "content", "name", "source"], JSON | some.sampled_from(ITEM_TYPES))


@bounded
@given(objects(PROTOCOL_KEYS, JSON | ITEM | some.lists(ITEM, max_size=2), size=1))
def test_responses_and_messages_bodies(changes):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    with contextlib.suppress(loraplex_client.InvalidArgumentError):
        assert messages.read_request(fields.Body(chat | changes)).prompts
    with contextlib.suppress(loraplex_client.InvalidArgumentError):
        assert responses.read_request(fields.Body({"input": "a"} | changes), [], None).messages
