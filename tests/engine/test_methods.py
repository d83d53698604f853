"""Each of PEFT's methods equals PEFT in a mixed batch, or is refused by name."""

from pathlib import Path

import peft
import pytest
import torch

from loraplex import InvalidArgumentError
from loraplex.adapters.peft.methods import METHODS, UNSERVED
from tests.support.engines import check_staggered, greedy, make_engine, run_staggered
from tests.support.folders import edit_json
from tests.support.tasks import check_generation, load_base, lora, train, virtual
from tests.support.tiny import random_prompt, randomise
from tests.support.twins import save_twin

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TASK = {"task_type": "CAUSAL_LM"}
SOME = TASK | {"target_modules": ["q_proj", "v_proj", "down_proj"]}
IA3 = {"target_modules": ["k_proj", "v_proj", "down_proj"], "feedforward_modules": ["down_proj"]}
ON_WEIGHTS = {
    "adalora": peft.AdaLoraConfig(init_r=5, target_r=3, total_step=9, **SOME),
    "beft": peft.BeftConfig(**SOME),
    "deft": peft.DeftConfig(r=3, **SOME),
    "deft-qr": peft.DeftConfig(r=3, decomposition_method="qr", alpha=5, **SOME),
    "delora": peft.DeloraConfig(r=3, **SOME),
    "gralora": peft.GraloraConfig(r=4, alpha=5, hybrid_r=2, **SOME),
    "hra": peft.HRAConfig(r=4, **SOME),
    "hra-gs": peft.HRAConfig(r=4, apply_GS=True, **SOME),
    "ia3": peft.IA3Config(**IA3, **TASK),
    "ln": peft.LNTuningConfig(**TASK),
    "loha": peft.LoHaConfig(r=3, alpha=9, rank_pattern={"v_proj": 2}, **SOME),
    "miss": peft.MissConfig(r=7, **SOME),
    "miss-mini": peft.MissConfig(r=6, mini_r=4, init_weights="mini", **SOME),
    "olora": lora("CAUSAL_LM", init_lora_weights="olora"),
    "paca": peft.PacaConfig(r=3, **SOME),
    "peanut": peft.PeanutConfig(r=3, depth=2, **SOME),
    "pissa": lora("CAUSAL_LM", init_lora_weights="pissa"),
    "pissa-dora": lora("CAUSAL_LM", init_lora_weights="pissa", use_dora=True, use_rslora=True),
    "pvera": peft.PveraConfig(r=5, **SOME),
    "tinylora": peft.TinyLoraConfig(r=2, u=5, weight_tying=1.0, **SOME),
    "tokens": peft.TrainableTokensConfig(token_indices=list(range(3, 200)), **TASK),
    "vblora": peft.VBLoRAConfig(r=3, num_vectors=7, vector_length=6, **SOME),
    "vera": peft.VeraConfig(r=5, **SOME),
}


@pytest.fixture(scope="module")
def tiny(zoo, tmp_path_factory):
    tiny = zoo["llama"].copy(tmp_path_factory.mktemp("methods"))
    cartridge = {"cartridge": peft.CartridgeConfig(num_virtual_tokens=5, **TASK)}
    for name, config in (ON_WEIGHTS | virtual("CAUSAL_LM") | cartridge).items():
        train(tiny, name, config)
    return tiny


@pytest.fixture(scope="module")
def engine(tiny):
    with make_engine(tiny, max_batch_tokens=24) as engine:
        yield engine


def check_virtual(engine, tiny, names):
    """Twice, so that the second round may find its prompts in the prefix cache."""
    requests = [greedy(random_prompt(n), name, 5) for n in (40, 1, 40) for name in names]
    for request, update in zip(requests, run_staggered(engine, requests, 1), strict=True):
        assert update.error is None
        (answer,) = update.outputs
        check_generation(tiny, request.adapter, "CAUSAL_LM", request.input_ids, answer)
        assert answer.num_cached_tokens < answer.num_input_tokens == len(request.input_ids)


def test_every_method_of_pefts_is_served_or_refused_in_the_docs():
    assert sorted([*METHODS, *UNSERVED]) == sorted(kind.value for kind in peft.PeftType)
    page = Path("docs/methods.md").read_text()
    assert [kind for kind in [*METHODS, *UNSERVED] if f"`{kind}`" not in page] == []


@pytest.mark.parametrize("name", ON_WEIGHTS)
def test_a_method_equals_peft_beside_a_lora(tiny, engine, name):
    prompt = random_prompt(30)
    check_staggered(engine, tiny.judge, [greedy(prompt, own) for own in (name, "full", None)], 1)
    change = tiny.judge.logprobs(name, prompt) - tiny.judge.logprobs(None, prompt)
    assert change.abs().max() > 0.05


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("settings", [{"tensor_parallel": 2}, {"model_impl": "transformers"}])
def test_all_methods_share_a_batch(tiny, settings):
    with make_engine(tiny, **settings) as engine:
        check_staggered(engine, tiny.judge, [greedy([5, 6, 7], own) for own in ON_WEIGHTS], 0)
        check_virtual(engine, tiny, ["prompt", "prefix", "ia3"])


def test_virtual_tokens_equal_peft_and_are_not_counted(tiny, engine):
    check_virtual(engine, tiny, [*virtual(None), "cartridge", "full", None])


@pytest.mark.parametrize(
    "kind",
    [
        *("gpt2", "gemma3_text", "gptj"),
        *(pytest.param(own, marks=pytest.mark.sweep) for own in ("qwen3", "opt", "gpt_neox")),
    ],
)
def test_virtual_tokens_on_other_families(tmp_path, kind):
    tiny = save_twin(tmp_path, kind)
    names = [train(tiny, name, virtual("CAUSAL_LM")[name]) for name in ("prompt", "prefix")]
    with make_engine(tiny, max_batch_tokens=24) as engine:
        check_virtual(engine, tiny, names)


def test_virtual_tokens_survive_preemption(tiny):
    requests = [
        greedy(random_prompt(9, i), own, 40) for i, own in enumerate(["prefix", "prompt"] * 2)
    ]
    with make_engine(tiny, memory="60KiB") as engine:
        for request, (answer,) in zip(requests, engine.generate(requests), strict=True):
            check_generation(tiny, request.adapter, "CAUSAL_LM", request.input_ids, answer)
        assert engine.info()["preemptions"] > 0


def test_a_pruned_adalora(tiny, engine):
    config = peft.AdaLoraConfig(init_r=4, target_r=1, total_step=9, **SOME)
    model = peft.get_peft_model(load_base(tiny, None), config)
    randomise((key, p) for key, p in model.named_parameters() if p.requires_grad)
    sizes = {key: p for key, p in model.named_parameters() if "lora_E" in key}
    kept = {key: torch.arange(4) < index % 4 for index, key in enumerate(sizes)}
    config.rank_pattern = {k.removeprefix("base_model.model."): x.tolist() for k, x in kept.items()}
    model.save_pretrained(tiny.adapters / "pruned")
    check_staggered(engine, tiny.judge, [greedy(random_prompt(9), "pruned")])


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("vera", {"save_projection": False}, "without its random projections"),
        ("pvera", {"sample_at_inference": True}, "answers are random"),
        ("miss", {"init_weights": "bat"}, "not low rank"),
        ("pissa", {"init_lora_weights": "pissa_niter_4"}, "cannot be made again"),
        ("prefix", {"num_virtual_tokens": 18}, r"prompt_embeddings are \[19, 96\]"),
        ("loha", {"peft_type": "LOKR"}, "'LOKR', which is not served, because .* not low rank"),
        ("loha", {"peft_type": "XLORA"}, "more than fixed matrices can. Run it with PEFT"),
    ],
)
def test_what_does_not_reduce_is_refused(tiny, tmp_path, name, change, cause):
    tiny = tiny.copy(tmp_path)
    edit_json(tiny.adapters / name / "adapter_config.json", **change)
    with make_engine(tiny) as engine, pytest.raises(InvalidArgumentError, match=cause):
        engine.generate([greedy([5], name)])


@pytest.mark.parametrize(("name", "cause"), [("prompt", "virtual tokens"), ("ia3", "uses IA3")])
def test_what_is_no_sum_of_deltas_cannot_be_mixed(engine, name, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        engine.generate([greedy([5], f"{name}:0.5+full:1")])
