"""`init --from-vllm`, and its model called as the clients of Triton's vLLM backend call theirs."""

import base64
import json
import queue
import re
import shutil

import httpx
import numpy as np
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from loraplex.launch.cli import main
from loraplex.launch.from_vllm import read_vllm_model
from tests.support.judge import TOLERANCE
from tests.support.server import Server
from tests.support.vision import file_of, picture

NAME, PROMPT = "vllm_model", "the quick brown fox"
ADAPTERS = {None: None, "doll": "full", "sheep": "team/mlp"}  # by lora_name
EXTRAS = ["finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens"]
EXTRAS += ["num_output_tokens"]
ALL = {f"return_{name}": True for name in EXTRAS}
# That backend's samples quote their numbers.
GREEDY = {"temperature": "0", "top_p": "1", "max_tokens": "8", "ignore_eos": True}
CONFIG = 'backend: "vllm"\ninstance_group [ { count: 1 kind: KIND_MODEL } ]\n'


def write_vllm_model(folder, engine, loras=None, config=CONFIG, version="1"):
    (folder / version).mkdir(parents=True)
    (folder / "config.pbtxt").write_text(config)
    if loras is not None:
        engine = {"enable_lora": "true"} | engine
        (folder / version / "multi_lora.json").write_text(json.dumps(loras))
    (folder / version / "model.json").write_text(json.dumps(engine))
    return folder


def init(folder, repository, *flags):
    return main(["init", "--from-vllm", str(folder), "-o", str(repository), *flags])


@pytest.fixture(scope="module")
def vllm(tiny, vision_zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("from_vllm")
    # That backend reads no sampling defaults from here, and these would spoil every comparison.
    model = shutil.copytree(tiny.model, root / "weights")
    defaults = {"do_sample": False, "repetition_penalty": 50.0, "stop_strings": list("aeiou ")}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    loras = {name: str(tiny.adapters / own) for name, own in ADAPTERS.items() if name}
    engine = {"model": str(model), "gpu_memory_utilization": 0.5, "enforce_eager": "true"}
    folders = [
        write_vllm_model(root / NAME, engine, loras),
        write_vllm_model(root / "llava", {"model": str(vision_zoo("llava").model)}),
    ]
    for folder in folders:
        assert init(folder, root / "new", "--device=cpu", "--memory=4MiB", "--threads=1") == 0
    with Server.stock(root / "new", models=[NAME, "llava"]) as server:
        yield server


def over_grpc(server, model, fields, parameters=None, outputs=None):
    inputs = []
    for name, value in fields.items():
        values = value if isinstance(value, list) else [value]
        is_flag = isinstance(value, bool)
        inputs.append(grpc.InferInput(name, [len(values)], "BOOL" if is_flag else "BYTES"))
        inputs[-1].set_data_from_numpy(np.array(values, bool if is_flag else object))
    results, responses = queue.SimpleQueue(), []
    with grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        client.start_stream(lambda result, error: results.put(error or result))
        requested = outputs and [grpc.InferRequestedOutput(name) for name in outputs]
        client.async_stream_infer(model, inputs, outputs=requested, parameters=parameters)
        client.stop_stream()  # which waits for the last response
    while not results.empty():
        if isinstance(result := results.get(), Exception):
            raise result
        arrays = {x.name: result.as_numpy(x.name) for x in result.get_response().outputs}
        assert all(array.ndim == 1 for array in arrays.values())
        responses.append(
            {
                name: [x.decode() if isinstance(x, bytes) else x for x in array.tolist()]
                for name, array in arrays.items()
            }
        )
    return responses


def over_http(server, model, fields):
    route = "generate_stream" if fields.get("parameters", fields).get("stream") else "generate"
    url = f"{server.url('http')}/v2/models/{model}/{route}"
    text = httpx.post(url, json=fields, timeout=120).text
    events = [line.removeprefix("data: ") for line in text.split("\n") if line]
    responses = []
    for event in map(json.loads, events):
        if "error" in event:
            raise InferenceServerException(event["error"])
        del event["model_name"], event["model_version"]
        responses.append({name: x if isinstance(x, list) else [x] for name, x in event.items()})
    return responses


@pytest.fixture
def ask(vllm, scheme):
    """Returns the responses, each with a list for every tensor."""

    def ask(sampling, model=NAME, **fields):
        fields = {"text_input": PROMPT, "sampling_parameters": json.dumps(sampling)} | fields
        return (over_grpc if scheme == "grpc" else over_http)(vllm, model, fields)

    return ask


def text_of(responses, index=0):
    return "".join(response["text_output"][index] for response in responses)


def tokens_of(responses, index=0):
    """There is no tensor of token ids, but under `logprobs: 0` each entry has one key."""
    entries = [entry for x in responses for entry in json.loads(x["logprobs"][index])]
    return [int(token) for (token,) in entries]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("lora", ADAPTERS)
def test_answers_are_pefts(ask, tiny, lora, stream):
    responses = ask(GREEDY | {"lora_name": lora, "logprobs": 0}, stream=stream, **ALL)
    prompt, tokens = tiny.tokenizer.encode(PROMPT), tokens_of(responses)
    own, best = tiny.judge.score(ADAPTERS[lora], prompt, tokens)
    assert len(tokens) == 8
    assert (best - own).max() <= TOLERANCE
    text = tiny.tokenizer.decode(tokens, skip_special_tokens=True)
    assert text_of(responses) == (text if stream else PROMPT + text)
    assert stream or len(responses) == 1

    count = 0
    for response in responses:
        count += response["num_output_tokens"][0]
        expected = pytest.approx([own[:count].sum().item()], abs=count * TOLERANCE)
        assert response["cumulative_logprob"] == expected
        assert response["finish_reason"] == ["length" if count == 8 else "None"]
        assert response["num_input_tokens"] == [len(prompt)]
    assert count == 8


@pytest.mark.parametrize("stream", [False, True])
def test_each_tensor_has_an_element_for_each_sample(ask, tiny, stream):
    sampling = {"n": "3", "best_of": 3, "seed": 1, "logprobs": 0, "ignore_eos": True}
    responses = ask(sampling | {"lora_name": "doll"}, stream=stream, **ALL)
    for response in responses:
        lengths = {name: len(values) for name, values in response.items()}
        assert lengths == dict.fromkeys(["text_output", *EXTRAS], 3) | {"num_input_tokens": 1}
    assert responses[-1]["finish_reason"] == ["length"] * 3
    samples = [tokens_of(responses, index) for index in range(3)]
    # vLLM's defaults are 16 tokens at temperature 1.
    assert [len(tokens) for tokens in samples] == [16] * 3
    assert len(set(map(tuple, samples))) == 3
    for index, tokens in enumerate(samples):
        own, _ = tiny.judge.score("full", tiny.tokenizer.encode(PROMPT), tokens)
        total = responses[-1]["cumulative_logprob"][index]
        assert total == pytest.approx(own.sum().item(), abs=16 * TOLERANCE)
        text = tiny.tokenizer.decode(tokens, skip_special_tokens=True)
        assert text_of(responses, index) == (text if stream else PROMPT + text)


def test_exclude_input_in_output(ask):
    text = text_of(ask(GREEDY, exclude_input_in_output=True))
    assert text
    assert not text.startswith(PROMPT)
    assert text_of(ask(GREEDY)) == PROMPT + text
    for stream in (False, True):
        assert text_of(ask(GREEDY, stream=stream, exclude_input_in_output=False)) == PROMPT + text


@pytest.mark.parametrize("extra", EXTRAS)
def test_only_the_flagged_outputs_come(ask, extra):
    (response,) = ask(GREEDY, **dict.fromkeys(ALL, False) | {f"return_{extra}": True})
    assert response.keys() == {"text_output", extra}


def test_a_sum_of_logprobs_needs_no_list_of_them(ask):
    (bare,), (listed,) = ask(GREEDY, **ALL), ask(GREEDY | {"logprobs": 2}, **ALL)
    assert bare["logprobs"] == ["null"]
    entries = [list(entry.values()) for entry in json.loads(listed["logprobs"][0])]
    assert [[x["rank"] for x in entry] for entry in entries] == [[1, 2]] * 8
    assert entries[0][0].keys() == {"logprob", "rank", "decoded_token"}
    total = sum(entry[0]["logprob"] for entry in entries)
    assert bare["cumulative_logprob"] == pytest.approx([total], abs=8 * TOLERANCE)


def test_sampling_keys_as_request_parameters(vllm):
    sampling, prompt = GREEDY | {"lora_name": "doll"}, {"text_input": PROMPT}
    tensors = prompt | {"sampling_parameters": json.dumps(sampling)}
    # The sample client sends both, and asks for the text alone.
    (both,) = over_grpc(vllm, NAME, tensors | ALL, sampling, ["text_output"])
    assert both.keys() == {"text_output"}
    assert over_grpc(vllm, NAME, prompt, sampling) == [both]
    assert over_grpc(vllm, NAME, tensors, {"max_tokens": "1", "trace": "x"}) == [both]
    assert over_grpc(vllm, NAME, prompt, GREEDY) != [both]
    assert over_http(vllm, NAME, prompt | {"parameters": sampling | {"stream": False}}) == [both]
    streamed = over_http(vllm, NAME, prompt | {"parameters": sampling | {"stream": True}})
    assert PROMPT + text_of(streamed) == text_of([both])


def test_keys_that_do_nothing_are_accepted(ask):
    idle = {"best_of": 1, "length_penalty": 1.0, "use_beam_search": False, "bad_words": []}
    idle |= {"skip_special_tokens": "true", "allowed_token_ids": None, "logprobs": False}
    assert ask(GREEDY | idle | {"top_k": -1, "guided_decoding": None}) == ask(GREEDY)


def test_a_null_max_tokens_fills_the_context(ask, tiny):
    (response,) = ask(GREEDY | {"max_tokens": None}, **ALL)
    context = json.loads((tiny.model / "config.json").read_text())["max_position_embeddings"]
    assert response["num_input_tokens"][0] + response["num_output_tokens"][0] == context


SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA["additionalProperties"] = False


@pytest.mark.parametrize(
    ("key", "guide", "pattern"),
    [
        ("guided_decoding", {"choice": ["yes", "no"]}, "yes|no"),
        ("guided_decoding", {"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ("guided_decoding", {"json": json.dumps(SCHEMA)}, r'\{\s*"ok"\s*:\s*(true|false)\s*\}'),
        ("structured_outputs", {"json": SCHEMA}, r'\{\s*"ok"\s*:\s*(true|false)\s*\}'),
        ("structured_outputs", {"json_object": True}, r"(?s)\{.*"),
    ],
)
def test_guided_decoding(ask, key, guide, pattern):
    unset = dict.fromkeys(["json", "regex", "choice", "grammar", "json_object"])
    fields = unset | {"backend": "xgrammar", "disable_any_whitespace": False} | guide
    sampling = {"temperature": 0, "max_tokens": 60, "lora_name": "doll", key: json.dumps(fields)}
    assert re.fullmatch(pattern, text_of(ask(sampling, exclude_input_in_output=True)))


def test_images_take_the_place_of_their_placeholders(ask, vision_zoo):
    parts = ["the", picture(1), "fox", picture(2), "and"]
    images = [base64.b64encode(file_of(part)).decode() for part in parts[1::2]]
    fields = {"text_input": "<image>".join(parts[::2]), "image": images}
    (response,) = ask(GREEDY | {"logprobs": 0}, "llava", **fields, **ALL)
    judge = vision_zoo("llava").judge
    inputs = judge.inputs(parts)
    prompt, pixels = inputs["input_ids"][0].tolist(), inputs["pixel_values"]
    own, best = judge.score(None, prompt, tokens_of([response]), pixel_values=pixels)
    assert (best - own).max() <= TOLERANCE
    assert response["cumulative_logprob"] == pytest.approx([own.sum().item()], abs=8 * TOLERANCE)
    assert response["num_input_tokens"] == [len(prompt)]
    assert text_of([response]).startswith(fields["text_input"])
    with pytest.raises(InferenceServerException, match="has 2 of <image>, and image has 1"):
        ask(GREEDY, "llava", **fields | {"image": images[:1]})


@pytest.mark.parametrize(
    ("sampling", "fields", "message"),
    [
        ({"lora_name": "full"}, {}, "NOT_FOUND: no adapter 'full'"),
        ({"lora_name": "full"}, {"stream": True}, "NOT_FOUND: no adapter 'full'"),
        ({"temperature": "hot"}, {}, "INVALID_ARG: temperature must be"),
        ({"n": "many"}, {}, "INVALID_ARG: n must be"),
        ({"max_tokens": 10_000}, {}, "INVALID_ARG: .*context"),
        ({"best_of": 4, "n": 2}, {}, "INVALID_ARG: best_of is implemented only as 2"),
        ({"skip_special_tokens": "no"}, {}, "INVALID_ARG: skip_special_tokens must be true or"),
        ({"allowed_token_ids": [5]}, {}, "INVALID_ARG: unknown sampling key 'allowed_token_ids'"),
        ({"guided_decoding": "{"}, {}, "INVALID_ARG: guided_decoding is not valid JSON"),
        ({"guided_decoding": {"grammar": "a"}}, {}, "INVALID_ARG: 'grammar' in guided_decoding"),
        (
            {"guided_decoding": {"regex": "a"}, "regex": "b"},
            {},
            "INVALID_ARG: regex is given twice",
        ),
        ({}, {"sampling_parameters": "[]"}, "INVALID_ARG: sampling_parameters must be a JSON obj"),
        ({}, {"image": ["AAAA"]}, "INVALID_ARG: this model takes no images"),
        ({}, {"text_input": ""}, "INVALID_ARG: the prompt is empty"),
    ],
)
def test_errors(ask, sampling, fields, message):
    with pytest.raises(InferenceServerException, match=message):
        ask(sampling, **fields)
    assert text_of(ask(GREEDY)).startswith(PROMPT)


def test_settings_carry_over(tmp_path):
    engine = {"model": "org/base", "dtype": "half", "tensor_parallel_size": 2, "max_num_seqs": 9}
    engine |= {"max_num_batched_tokens": 512, "kv_cache_memory_bytes": 2**30, "seed": None}
    engine |= {"enable_prefix_caching": "false"}
    folder = write_vllm_model(tmp_path / "chat", engine, {"a": "/loras/a", "b": "org/b"})
    options = {"model": "org/base", "dtype": "float16", "tensor_parallel": 2, "max_running": 9}
    options |= {"max_batch_tokens": 512, "memory": 2**30, "prefix_cache": "off", "instances": 1}
    options["adapter"] = ["a=/loras/a", "b=org/b"]
    assert read_vllm_model(folder, {}) == ("chat", options, [])


def test_flags_win(tmp_path):
    engine = {"model": "org/base", "dtype": "half"}
    folder = write_vllm_model(tmp_path / "chat", engine, {"a": "/loras/a", "b": "/loras/b"})
    flags = ["org/other", "--dtype=bfloat16", "--adapter=a=/new/a", "--instances=2", "--name=new"]
    assert init(folder, tmp_path / "out", *flags) == 0
    config = (tmp_path / "out/new/config.pbtxt").read_text().replace("\\042", "'")
    for wanted in ('"org/other"', '"bfloat16"', "['b=/loras/b', 'a=/new/a']", "count: 2"):
        assert wanted in config


def test_relative_paths_start_where_init_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
    folder = write_vllm_model(tmp_path / "chat", {"model": "org/base"}, {"a": "b", "b": "a"})
    aliases = read_vllm_model(folder, {}).options["adapter"]
    assert aliases == [f"a={tmp_path / 'b'}", f"b={tmp_path / 'a'}"]


def test_the_highest_version_is_read_unless_one_is_named(tmp_path):
    folder = tmp_path / "chat"
    for version in ("1", "9", "10", "draft"):
        write_vllm_model(folder, {"model": f"org/v{version}"}, version=version)
    for path, version in ((folder, 10), (folder / "9", 9), (folder / "9/..", 10)):
        name, options, left_out = read_vllm_model(path, {})
        assert (name, options["model"]) == ("chat", f"org/v{version}")
        assert left_out == [f"version {version}: the new model is version 1"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_may_have_a_byte_order_mark(tmp_path, encoding):
    folder = write_vllm_model(tmp_path / "chat", {"model": "org/base"}, {"a": "/loras/a"})
    expected = read_vllm_model(folder, {})
    for path in folder.glob("1/*.json"):
        path.write_text(path.read_text(), encoding)
    assert read_vllm_model(folder, {}) == expected


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("# instance_group [ { count: 4 } ]", {}),
        ("instance_group { kind: KIND_CPU }", {}),
        ("model_warmup [ { count: 5 } ] instance_group [ { count: 2 } ]", {"instances": 2}),
        ("instance_group [ { rate_limiter { resources [ { count: 7 } ] } } ]", {}),
        ("instance_group: [ { gpus: [ 1, 2 ] }, { gpus: 3 } ]", {"device": "cuda:1,2,3"}),
    ],
)
def test_instance_groups(tmp_path, config, options):
    folder = write_vllm_model(tmp_path / "chat", {}, config=config)
    assert read_vllm_model(folder, {}).options == options | {"adapter": []}


def test_what_is_left_out_is_listed(tmp_path, capsys):
    engine = {"model": "org/base", "enable_lora": False, "max_model_len": 99, "novelty": 1}
    config = CONFIG + 'parameters: { key: "REPORT_CUSTOM_METRICS" } version_policy { all {} }'
    folder = write_vllm_model(tmp_path / "chat", engine, {"a": "/loras/a"}, config)
    assert init(folder, tmp_path / "out") == 0
    assert re.findall("Not carried over: (.*?):", capsys.readouterr().out) == [
        "'max_model_len' = 99",
        "'novelty' = 1",
        "'REPORT_CUSTOM_METRICS' in config.pbtxt",
        "version_policy in config.pbtxt",
        "multi_lora.json",
    ]
    assert "/loras/a" not in (tmp_path / "out/chat/config.pbtxt").read_text()


def test_settings_that_change_answers_stop_the_command(tmp_path, capsys):
    settings = {"quantization": "fp8", "tokenizer": "org/other", "revision": "v2", "task": "embed"}
    settings |= {"hf_overrides": {"rope_theta": 5}, "kv_cache_dtype": "fp8", "load_format": "dummy"}
    folder = write_vllm_model(tmp_path / "chat", {"model": "org/base"} | settings)
    assert init(folder, tmp_path / "out") == 1
    assert re.findall(r"(?m)^  (\w+) = ", capsys.readouterr().err) == list(settings)
    assert not (tmp_path / "out").exists()


def test_such_settings_pass_at_their_defaults(tmp_path):
    engine = {"model": "org/base", "quantization": None, "tokenizer": "org/base"}
    engine |= {"revision": "main", "hf_overrides": {}, "kv_cache_dtype": "auto"}
    assert read_vllm_model(write_vllm_model(tmp_path / "chat", engine), {}).left_out == []


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.json", None, "has no model.json, and no version folder"),
        ("model.json", '{"model": "a",}', "model.json is not valid JSON"),
        ("model.json", "[]", "model.json must be a JSON object"),
        ("model.json", "{}", "'model' is required"),
        ("model.json", '{"model": "a", "dtype": "int4"}', "dtype must be one of"),
        ("multi_lora.json", None, "cannot read multi_lora.json"),
        ("multi_lora.json", "", "multi_lora.json is not valid JSON"),
        ("multi_lora.json", '{"a": 1}', "must map 'a' to a path"),
        ("multi_lora.json", '{"a=b": "/c"}', "'a=b' is empty, or has '='"),
    ],
)
def test_bad_files(tmp_path, capsys, file, content, message):
    folder = write_vllm_model(tmp_path / "chat", {"model": "org/base"}, {})
    (folder / "1" / file).unlink()
    if content is not None:
        (folder / "1" / file).write_text(content)
    assert init(folder, tmp_path / "out") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_vllm_model_is_never_overwritten(tmp_path, capsys):
    folder = write_vllm_model(tmp_path / "chat", {"model": "org/base"})
    assert init(folder, tmp_path) == 1
    assert "holds another model" in capsys.readouterr().err
    assert (folder / "config.pbtxt").read_text() == CONFIG
