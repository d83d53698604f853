"""Models on transformers' own code equal PEFT, in whichever way they run, or are refused."""

import functools
import logging
import shutil
from pathlib import Path

import pytest
import torch

from loraplex import Chunk, InvalidArgumentError, Request
from loraplex.models.hosted import by_sequence, packed
from tests.models.survey import check_twin
from tests.support.engines import check_staggered, greedy, make_engine
from tests.support.folders import edit_config, edit_json, edit_weights
from tests.support.tiny import Tiny, random_prompt
from tests.support.twins import save_twin, save_twin_adapter
from tests.support.variants import CASES, MIXES, check_together

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PACKED, BY_SEQUENCE = "transformers, packed", "transformers, by sequence"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return functools.cache(lambda kind: save_twin(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(params=[PACKED, BY_SEQUENCE])
def way(request, monkeypatch):
    if request.param == BY_SEQUENCE:
        monkeypatch.setattr(packed, "survey", lambda *_: 1 / 0)
    return request.param


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("gpt_neox", PACKED),  # a partial RoPE, and its own name for the head
        ("cohere2", PACKED),  # a sliding window, and a scale on the logits
        slow("bart", BY_SEQUENCE),  # it runs packed with no error, and with wrong answers
        slow("qwen3_next", BY_SEQUENCE),  # so does this hybrid
        slow("bloom", BY_SEQUENCE),  # no attention hook
        slow("llama4_text", BY_SEQUENCE),  # chunked attention, which no short comparison shows
        slow("gpt_oss", BY_SEQUENCE),  # attention sinks
        slow("mamba", BY_SEQUENCE),
        slow("openai-gpt", f"{BY_SEQUENCE}, no cache"),
        slow("qwen2_5_vl", PACKED),  # with a tower, and no processor
    ],
)
def test_a_model_of_each_kind_equals_peft(twin, kind, expected):
    assert check_twin(twin(kind)) == expected


@pytest.mark.parametrize("family", [slow("llama"), slow("qwen2"), "gemma3", slow("gpt2")])
def test_all_variants_in_one_batch(variants, way, family):
    tiny = variants(family, CASES[family])
    mixes = MIXES if family == "llama" else []
    with make_engine(tiny, memory="32MiB", model_impl="transformers") as engine:
        check_together(engine, tiny, [*CASES[family], *mixes, None], 3)
        assert engine.info()["model_impl"] == way


@pytest.mark.slow
def test_a_head_with_a_bias(twin):
    tiny = twin("phi")
    save_twin_adapter(tiny, "saved", target_modules=["fc1"], modules_to_save=["lm_head"])
    save_twin_adapter(tiny, "dora", target_modules=["lm_head"], use_dora=True)
    save_twin_adapter(tiny, "biases", target_modules=["lm_head", "dense"], bias="all")
    assert check_twin(tiny, ("saved", "dora", None, "biases")) == PACKED


@pytest.mark.parametrize("kind", ["qwen3_moe", slow("gpt_oss"), slow("granitemoe")])
def test_experts_and_routers_as_target_parameters(twin, way, kind):
    tiny, router = twin(kind), "gate.weight" if kind == "qwen3_moe" else "router.weight"
    patterns = {"rank_pattern": {"down_proj": 5}, "alpha_pattern": {"gate_up_proj": 3}}
    save_twin_adapter(tiny, "both", r=2, target_modules=[], target_parameters=STACKS, **patterns)
    save_twin_adapter(tiny, "up", r=3, target_modules=["v_proj"], target_parameters=STACKS[:1])
    save_twin_adapter(tiny, "routed", r=2, target_parameters=[STACKS[1], router], target_modules=[])
    check_twin(tiny, ("both", None, "up", "routed", "some"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "block", "names"),
    [
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
    ],
)
def test_the_older_keys_with_a_module_for_each_expert(twin, kind, block, names):
    tiny = twin(kind)
    folder = shutil.copytree(tiny.adapters / "all", tiny.adapters / "older")
    config = tiny.judge.model(None).config
    hidden, inner = config.hidden_size, getattr(config, "moe_intermediate_size", 48)
    shapes = dict(zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
    modules = {f"experts.{e}.{name}": shapes[name] for e in range(4) for name in names}

    def fill(tensors):
        tensors.clear()
        for layer in range(config.num_hidden_layers):
            for name, (rows, columns) in (modules | {"gate": (4, hidden)}).items():
                key = f"base_model.model.model.layers.{layer}.{block}.{name}"
                tensors[f"{key}.lora_A.weight"] = torch.randn(3, columns) / 8
                tensors[f"{key}.lora_B.weight"] = torch.randn(rows, 3) / 4

    edit_weights(folder, fill)
    edit_config(folder, target_modules=[*names, "gate"])
    check_twin(tiny, ("older", None))
    base, adapted = (tiny.judge.logprobs(name, random_prompt(9)) for name in (None, "older"))
    assert (adapted - base).abs().mean() > 0.02  # so PEFT has read those keys too


@pytest.mark.slow
def test_a_recurrent_state_takes_pages_and_survives_preemption(twin, caplog):
    tiny = twin("lfm2")
    with caplog.at_level(logging.WARNING), make_engine(tiny, memory="340KiB") as engine:
        requests = [greedy(random_prompt(12), name, 40) for name in ("some", None) * 3]
        check_staggered(engine, tiny.judge, requests, gap=0)
        assert engine.info()["preemptions"] > 0
        assert engine.info()["cached_pages"] == 0
    assert caplog.text.count("the prefix cache and drafts are off") == 1
    with make_engine(twin("mamba"), memory="16KiB") as engine:
        assert engine.info()["pages"] > 1
        with pytest.raises(InvalidArgumentError, match="the whole pool"):
            engine.generate([greedy([5], None, 1)])


def test_a_step_that_fails_leaves_no_state_half_updated(tiny, monkeypatch):
    real, calls = by_sequence._SequencePass.reach_head, iter(range(1000))

    def fail_once(*arguments):
        assert next(calls) != 5
        return real(*arguments)

    monkeypatch.setattr(packed, "survey", lambda *_: 1 / 0)
    with make_engine(tiny, model_impl="transformers") as engine:
        monkeypatch.setattr(by_sequence._SequencePass, "reach_head", fail_once)
        requests = [greedy(random_prompt(9), name, 8) for name in ("full", None)]
        check_together(engine, tiny, [request.adapter for request in requests], 8)
    assert next(calls) > 6


@pytest.mark.slow
def test_int8_rounds_a_hosted_model_as_it_does_a_native_one(tiny):
    scores = []
    for choice in ("native", "transformers"):
        with make_engine(tiny, quantize="int8", model_impl=choice) as engine:
            ((output,),) = engine.generate([greedy(random_prompt(20), "full")])
            scores.append(output.token_logprobs)
    assert scores[1] == pytest.approx(scores[0], abs=2e-3)


def test_an_option_that_the_native_family_lacks_is_hosted(tiny, tmp_path):
    own = Tiny(shutil.copytree(tiny.model, tmp_path / "model"), tiny.adapters)
    edit_json(own.model / "config.json", hidden_act="relu")
    assert check_twin(own, ("full", None)) == PACKED
    with pytest.raises(InvalidArgumentError, match="hidden_act"):
        make_engine(own, model_impl="native")


def test_an_adapter_in_the_models_own_folder_is_not_applied(tiny, tmp_path):
    model = shutil.copytree(tiny.model, tmp_path / "model")
    shutil.copytree(tiny.adapters / "full", model, dirs_exist_ok=True)
    with make_engine(Tiny(model, tiny.adapters), model_impl="transformers") as engine:
        check_staggered(engine, tiny.judge, [greedy(random_prompt(9), x) for x in (None, "q-v")])


@pytest.mark.slow
def test_a_model_that_is_not_causal_is_refused(twin, tmp_path):
    model = shutil.copytree(twin("bert").model, tmp_path / "model")
    edit_json(model / "config.json", is_decoder=False)
    with pytest.raises(InvalidArgumentError, match="not causal"):
        make_engine(Tiny(model, None))


def test_missing_weights_and_several_ranks_are_refused(twin, tmp_path):
    model = shutil.copytree(twin("gpt_neox").model, tmp_path / "model")
    with pytest.raises(InvalidArgumentError, match="only for the native families"):
        make_engine(Tiny(model, None), tensor_parallel=2)
    edit_json(model / "config.json", num_hidden_layers=5)
    with pytest.raises(InvalidArgumentError, match=r"weights lack .*layers\.4"):
        make_engine(Tiny(model, None))


@pytest.mark.slow
def test_a_picture_is_refused_and_not_dropped(twin):
    with (
        make_engine(twin("qwen2_5_vl")) as engine,
        pytest.raises(InvalidArgumentError, match="text only"),
    ):
        engine.generate([Request(chunks=[Chunk(b"", "image/png"), Chunk("What is it?")])])


REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_it_is_trusted(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "c"))
    model, mark = shutil.copytree(tiny.model, tmp_path / "model"), tmp_path / "ran"
    Path(model, "own.py").write_text(REMOTE_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    changes = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    edit_json(model / "config.json", **changes)
    with pytest.raises(InvalidArgumentError, match="--trust-remote-code"):
        make_engine(Tiny(model, tiny.adapters))
    assert not mark.exists()
    with make_engine(Tiny(model, tiny.adapters), trust_remote_code=True) as engine:
        check_staggered(engine, tiny.judge, [greedy(random_prompt(9), "full")])
    assert mark.exists()
