"""Models on transformers' own code equal PEFT, in whichever way they run, or are refused."""

import functools
import logging
import shutil
from pathlib import Path

import pytest
import torch

from loraplex import Chunk, InvalidArgumentError, Request
from loraplex.models.hosted import by_sequence, packed, shadows, traced
from loraplex.models.hosted.host_reads import HostReads
from tests.models.survey import check_twin
from tests.support.engines import check_staggered, greedy, make_engine, step_until
from tests.support.folders import edit_config, edit_json, edit_weights
from tests.support.tiny import Tiny, random_prompt
from tests.support.twins import WINDOW, save_twin, save_twin_adapter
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
        slow("gpt_oss", PACKED),  # attention sinks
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
    with pytest.raises(InvalidArgumentError, match="Leave --kv-cache-dtype out"):
        make_engine(twin("mamba"), kv_cache_dtype="fp8")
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


def test_missing_weights_are_refused(twin, tmp_path):
    model = shutil.copytree(twin("gpt_neox").model, tmp_path / "model")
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


@pytest.mark.slow
@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("olmo2", PACKED),  # whose plan gathers outputs and splits inputs
        ("qwen3_moe", PACKED),
        ("qwen3_next", BY_SEQUENCE),
    ],
)
def test_two_ranks_follow_the_models_own_plan(twin, kind, expected):
    tiny = twin(kind)
    options = {"use_dora": True} if kind == "olmo2" else {"target_parameters": STACKS}
    save_twin_adapter(tiny, "more", target_modules=["q_proj", "o_proj"], **options)
    assert check_twin(tiny, ("all", None, "more"), tensor_parallel=2) == expected


@pytest.mark.slow
def test_ranks_are_refused_without_a_plan_or_with_too_few_heads(twin):
    with pytest.raises(InvalidArgumentError, match="has no tp_plan"):
        make_engine(twin("bloom"), tensor_parallel=2)
    with pytest.raises(InvalidArgumentError, match=r"2 KV heads\. It may be 1, 2$"):
        make_engine(twin("cohere2"), tensor_parallel=4)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("gpt_neox", True),  # a partial RoPE, layer norms and the exact GELU
        ("cohere2", True),  # an interleaved RoPE
        slow("qwen2_5_vl", True),
        slow("qwen3_moe", False),
    ],
)
def test_the_code_between_projections_is_traced(twin, kind, expected):
    with make_engine(twin(kind), kernels="cpu") as engine:
        assert isinstance(engine._loop._runner.rank.model, traced.TracedModel) == expected


def test_a_wrong_trace_is_not_used(twin, monkeypatch):
    monkeypatch.setitem(shadows._REWRITES, "silu", torch.relu)
    with make_engine(twin("cohere2"), kernels="cpu") as engine:
        assert isinstance(engine._loop._runner.rank.model, packed.PackedModel)


@pytest.mark.parametrize(("rope", "waits"), [("default", False), ("dynamic", True)])
def test_code_that_reads_from_the_device_is_noticed(tiny, tmp_path, monkeypatch, rope, waits):
    """That is what keeps it out of CUDA graphs."""
    own, reads = Tiny(shutil.copytree(tiny.model, tmp_path / "model"), tiny.adapters), HostReads()
    scaling = {"rope_type": rope, "rope_theta": 1e4, "factor": 2.0}
    edit_json(own.model / "config.json", rope_parameters=scaling)
    real = packed.PackedModel.forward

    def forward(*arguments):
        with reads:
            return real(*arguments)

    monkeypatch.setattr(packed.PackedModel, "forward", forward)
    make_engine(own, model_impl="transformers", kernels="cpu").close()
    assert bool(reads.first) == waits


@pytest.mark.parametrize("kind", ["cohere2", slow("gemma4_text")])
def test_a_window_gives_back_its_pages(twin, kind):
    tiny, length = twin(kind), 12 * WINDOW
    with make_engine(tiny, max_batch_tokens=32, memory="64MiB") as engine:
        engine.submit(request := greedy(random_prompt(length), "some", 3, stream=True))
        step_until(engine, lambda updates: updates)
        windows = engine._loop._scheduler.layout.windows
        blocks = (length // 16 if window is None else 4 for window in windows)
        assert WINDOW in windows
        assert 0 < engine.info()["kv_pages"] <= sum(blocks) + len(windows)
        step_until(engine, lambda updates: any(update.final for update in updates))
        check_staggered(engine, tiny.judge, [greedy(request.input_ids, "some", 20)])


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
