"""The tensors and routes, as a program with no Loraplex client sees them."""

import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import tritonclient.grpc as grpcclient
from tritonclient.utils import np_to_triton_dtype

from tests.support.server import wait_for
from tests.support.tiny import CONTEXT, VOCAB, random_prompt
from tests.support.traffic import check_traffic

SHORT = '{"max_tokens": 6, "temperature": 0, "ignore_eos": true}'


def infer(server, outputs=None, parameters=None, **values):
    """All the responses as (result, error), up to the one with the final flag."""
    inputs = []
    for name, value in values.items():
        dtype = {str: object, bytes: object, bool: bool, list: np.int32}[type(value)]
        array = np.array([value], dtype).reshape(1, -1)
        inputs.append(grpcclient.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    inbox, responses = queue.SimpleQueue(), []
    with grpcclient.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        client.start_stream(lambda result, error: inbox.put((result, error)), headers=WITH_CODES)
        wanted = outputs and [grpcclient.InferRequestedOutput(name) for name in outputs]
        client.async_stream_infer("loraplex", inputs, outputs=wanted, parameters=parameters)
        while True:
            responses.append(inbox.get(timeout=60))
            result, error = responses[-1]
            if error or result.get_response().parameters["triton_final_response"].bool_param:
                return responses


WITH_CODES = {"triton_grpc_error": "true"}


def joined(responses, name):
    arrays = (result.as_numpy(name) for result, _ in responses)
    return [value for array in arrays if array is not None for value in array.ravel().tolist()]


def post(server, body, route="generate"):
    return httpx.post(f"{server.url('http')}/v2/models/loraplex/{route}", json=body, timeout=60)


def test_streamed_and_unstreamed_agree_and_the_final_flag_rides_on_data(server):
    sampling = SHORT.replace("6", "300")
    whole = infer(server, text_input="the fox", sampling_parameters=sampling)
    parts = infer(server, text_input="the fox", sampling_parameters=sampling, stream=True)
    assert len(whole) == 1 < len(parts)
    assert joined(parts, "token_ids") == joined(whole, "token_ids")
    text = "".join(piece.decode() for piece in joined(parts, "text_output"))
    assert [text.encode()] == joined(whole, "text_output")
    assert joined(parts, "finish_reason") == joined(parts[-1:], "finish_reason") == [b"length"]
    assert sum(joined(parts, "num_output_tokens")) == 300


def test_only_requested_outputs_come_back(server):
    ((result, _),) = infer(server, ["token_ids"], input_ids=[5], sampling_parameters=SHORT)
    assert [output.name for output in result.get_response().outputs] == ["token_ids"]


def test_sampling_keys_may_be_request_parameters(server):
    expected = infer(server, input_ids=[5], adapter_id="full", sampling_parameters=SHORT)
    keys = {"max_tokens": "6", "temperature": 0.0, "ignore_eos": True, "lora_name": "full"}
    actual = infer(server, parameters=keys, input_ids=[5])
    assert joined(actual, "token_ids") == joined(expected, "token_ids")
    for body in ({"parameters": keys}, keys):
        answer = post(server, {"input_ids": [5], **body}).json()
        assert answer["token_ids"] == joined(expected, "token_ids")


def test_the_prompt_is_echoed_on_request(server):
    body = {"text_input": "the fox", "sampling_parameters": SHORT}
    plain = post(server, body).json()["text_output"]
    echoed = post(server, body | {"exclude_input_in_output": False}).json()["text_output"]
    assert echoed == "the fox" + plain


BAD = [
    ({"text_input": "a", "adapter_id": "ful"}, "NOT_FOUND: no adapter 'ful'"),
    ({"text_input": "a", "adapter_id": "../adapters/full"}, "leaves the adapter folder"),
    ({"text_input": "a", "adapter_id": "full\0"}, "NOT_FOUND: no adapter"),
    ({"text_input": "a", "adapter_id": b"\xff"}, "adapter_id is not valid UTF-8"),
    ({"text_input": "a", "sampling_parameters": "{"}, "sampling_parameters is not valid JSON"),
    ({"text_input": "a", "sampling_parameters": "[1]"}, "must be a JSON object"),
    ({"text_input": "a", "sampling_parameters": "[" * 10**5}, "nested too deeply"),
    ({"text_input": "a", "sampling_parameters": '{"top_q": 1}'}, "unknown sampling key 'top_q'"),
    ({"text_input": "a", "sampling_parameters": '{"top_p": 2}'}, "top_p must be"),
    ({"text_input": "a", "parameters": {"adaptor_id": "full"}}, "Did you mean 'adapter_id'"),
    ({"text_input": "a", "sampling_parameters": SHORT, "parameters": {"max_tokens": 1}}, "differs"),
    ({"text_input": ""}, "the prompt is empty"),
    ({"text_input": b"ab\xc3"}, "text_input is not valid UTF-8 at byte 2"),
    ({"messages": "hello"}, "messages is not valid JSON"),
    ({"messages": "null"}, "messages must be a list"),
    ({"input_ids": [VOCAB]}, "outside the vocabulary"),
    ({"input_ids": [3] * (CONTEXT + 1)}, f"context of {CONTEXT}"),
    ({"input_ids": [3], "text_input": "a"}, "not text_input and input_ids"),
    ({"adapter_id": "full"}, "exactly one of"),
    ({"control": '{"op": "reboot"}'}, "not 'reboot'"),
    ({"control": '{"op": "tokenize", "text": 3}'}, "needs text"),
]


def test_bad_input_gets_its_code_and_touches_no_other_request(server, tiny):
    errors = []

    def misbehave():
        errors.extend(infer(server, **request)[-1][1] for request, _ in BAD)

    thread = threading.Thread(target=misbehave)
    thread.start()
    while thread.is_alive():
        check_traffic(server, tiny.judge, [(n, random_prompt(9), 200) for n in ("full", None)])
    for error, (_, message) in zip(errors, BAD, strict=True):
        code = "NOT_FOUND" if "NOT_FOUND" in message else "INVALID_ARG"
        assert message in error.message()
        assert error.message().startswith(f"{code}: ")
        assert error.status().startswith(f"StatusCode.{code}")


def test_a_flood_of_error_statuses_does_not_crash_triton(server):
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(infer, server, text_input="a", adapter_id="x") for _ in range(300)]
        assert all("no adapter" in job.result()[0][1].message() for job in jobs)


def test_a_parameter_that_is_not_utf8_is_invalid(server):
    url = f"{server.url('http')}/v2/models/loraplex/generate"
    response = httpx.post(url, content=b'{"text_input": "a", "stop": "\xff"}', timeout=60)
    assert response.json()["error"].startswith("INVALID_ARG: the request's parameters")


def test_a_list_of_prompts_is_refused(server):
    response = post(server, {"text_input": ["a", "b"]})
    assert response.status_code == 400
    assert response.json()["error"].startswith("INVALID_ARG: text_input holds a batch of 2")


def test_a_caller_that_leaves_unnoticed_is_ended_by_its_deadline(server):
    # The scores make it take many times its deadline.
    sampling = {"max_tokens": 300, "n": 128, "ignore_eos": True, "logprobs": 10, "timeout_s": 1}
    body = {"input_ids": [5], "sampling_parameters": json.dumps(sampling)}
    with server.client() as client:
        before = client.info()["steps"]
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{server.url('http')}/v2/models/loraplex/generate", json=body, timeout=0.3)
        wait_for(lambda: client.info()["steps"] > before)
        wait_for(lambda: client.info()["kv_pages"] == 0)
    assert "UNAVAILABLE: the request passed its deadline" in post(server, body).json()["error"]
