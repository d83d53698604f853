"""What an engine imports, which is most of the time that it takes to start."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys
from loraplex import Engine, Request, Settings

with Engine(Settings(sys.argv[1], adapters=sys.argv[2], memory="1MiB"), "cpu") as engine:
    sampling = {"max_tokens": 3, "top_p": 0.9, "logprobs": 2}
    engine.generate([Request(input_ids=[5], adapter="full", sampling=sampling)])
print(*sys.modules)
"""


@pytest.mark.slow
def test_a_native_text_model_does_without_transformers_modelling_code(zoo):
    command = [sys.executable, "-c", PROGRAM, zoo["llama"].model, zoo["llama"].adapters]
    modules = set(subprocess.check_output(command, text=True).split())
    assert "transformers" in modules
    assert not modules & {"transformers.modeling_utils", "torch._dynamo"}
