"""With int8 or w8a8, the engine equals PEFT on a base model whose matrices were rounded so."""

import pytest
import torch
import transformers

from loraplex import InvalidArgumentError
from loraplex.loading.formats.int8 import Int8
from tests.support.engines import DEVICE, check_staggered, greedy, make_engine
from tests.support.judge import Judge
from tests.support.tiny import random_prompt


def rounded_judge(tiny, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.model, dtype=torch.float32)
    model.config.tie_word_embeddings = False
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | transformers.Conv1D):
            inputs = int(isinstance(module, torch.nn.Linear))
            scales = module.weight.abs().amax(inputs, keepdim=True) / 127
            module.weight = torch.nn.Parameter((module.weight / scales).round() * scales)
    model.save_pretrained(folder)
    return Judge(folder, tiny.adapters)


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen2", {}),
        ("gpt2", {}),
        ("phi3", {"tensor_parallel": 2}),
        ("llama", {"quantize": "w8a8"}),
        ("gpt2", {"quantize": "w8a8", "model_impl": "transformers"}),
        ("phi3", {"quantize": "w8a8", "tensor_parallel": 2}),
        pytest.param("llama", {"kernels": "triton"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_int8_equals_peft_on_the_rounded_model(zoo, tmp_path, family, settings):
    tiny, is_interpreted = zoo[family], "kernels" in settings and DEVICE == "cpu"
    count, gap = (2, 0) if is_interpreted else (12, 2)
    requests = [greedy(random_prompt(21), name, count) for name in ("full", None, "q-v")]
    cpu = {"kernels": "cpu"} if "quantize" in settings else {"quantize": "int8"}
    with make_engine(tiny, **cpu, **settings) as engine:
        check_staggered(engine, rounded_judge(tiny, tmp_path), requests, gap)
        with pytest.raises(AssertionError):
            check_staggered(engine, tiny.judge, requests[:1])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapters_own_head_is_not_rounded(variants, tmp_path):
    tiny = variants("llama", ["saved-head"])
    requests = [greedy(random_prompt(9), name) for name in ("saved-head", None)]
    with make_engine(tiny, quantize="int8") as engine:
        check_staggered(engine, rounded_judge(tiny, tmp_path), requests)


def test_a_row_of_zeros_stays_zeros():
    whole, scales = Int8().from_dense(torch.tensor([[0.0, 0.0], [-2.0, 0.5]]), torch.device("cpu"))
    assert (whole.tolist(), scales.tolist()) == ([[0, 0], [-127, 32]], [0, pytest.approx(2 / 127)])


def test_w8a8_needs_the_cpu_kernels(tiny):
    with pytest.raises(InvalidArgumentError, match=r"triton kernels lack\. Use --quantize int8"):
        make_engine(tiny, quantize="w8a8", kernels="triton")
