"""No input of a request is passed over in silence."""

import json

import numpy as np
import pytest

from loraplex import InvalidArgumentError
from loraplex.sampling.generation_config import model_defaults
from loraplex.sampling.params import SamplingParams, parse_sampling
from loraplex.serving.inputs import read_request
from loraplex.serving.vllm_dialect import VllmCall


def tensors(**texts):
    return {name: np.array([[text.encode()]], object) for name, text in texts.items()}


def vllm_sampling(**keys):
    given = tensors(text_input="a", sampling_parameters=json.dumps(keys))
    call = VllmCall({name: tensor[0] for name, tensor in given.items()}, "", None)
    return parse_sampling(call.request.sampling)


@pytest.mark.parametrize(
    ("beside", "parameters", "key"),
    [
        ({"adapter_id": "a"}, {}, "adapter_id"),
        ({"tools": "[{}]"}, {}, "tools"),
        ({"sampling_parameters": '{"adapter_patterns": ["a"]}'}, {}, "adapter_patterns"),
        ({}, {"lora_name": "a"}, "lora_name"),
    ],
)
def test_what_would_change_a_controls_answer_belongs_inside_it(beside, parameters, key):
    control = '{"op": "tokenize", "text": "a"}'
    with pytest.raises(InvalidArgumentError, match=f"{key} is not read beside control"):
        read_request(tensors(control=control, **beside), json.dumps(parameters))
    idle = read_request(tensors(control=control, adapter_id="", tools=""), '{"seed": 1}')
    assert idle.fields == json.loads(control)


def test_vllms_defaults_override_all_of_generation_config():
    config = {"do_sample": False, "num_beams": 2, "suppress_tokens": [5], "max_new_tokens": 3}
    config |= {"stop_strings": "a", "num_return_sequences": 2, "min_length": 9, "top_p": 0.1}
    params = SamplingParams(**model_defaults(config, []) | vllm_sampling(skip_special_tokens=False))
    assert params == SamplingParams(max_tokens=16, skip_special_tokens=False)


def test_an_empty_whitespace_pattern_is_refused():
    with pytest.raises(InvalidArgumentError, match="'whitespace_pattern' in guided_decoding"):
        vllm_sampling(guided_decoding={"json": {}, "whitespace_pattern": ""})
