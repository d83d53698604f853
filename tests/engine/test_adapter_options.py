"""Each key of adapter_config.json is obeyed, is known to change nothing, or is refused by name."""

import dataclasses
import shutil
import typing

import peft
import pytest

from loraplex import InvalidArgumentError
from loraplex.adapters.peft import kinds, options
from loraplex.adapters.peft.config import parse_config
from loraplex.launch.cli import main
from tests.support.engines import greedy, make_engine
from tests.support.folders import edit_config, edit_weights
from tests.support.tiny import VOCAB, save_adapter
from tests.support.variants import INVOCATION, PROMPT, TIED, check_as_they_load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

NEWER = {"peft_version": "0.99.0.dev0@abc"}
SAVED = {"modules_to_save": ["embed_tokens", "lm_head"]} | TIED
SHARED = {"target_modules": ["embed_tokens", "q_proj"]} | TIED


@pytest.fixture(scope="module")
def tiny(zoo, tmp_path_factory):
    return zoo["qwen2"].copy(tmp_path_factory.mktemp("options"))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.adapters / "q-v", tiny.adapters / tmp_path.name)


def parse(**changes):
    return parse_config({"peft_type": "LORA", "task_type": "CAUSAL_LM"} | changes)


def test_every_option_of_the_installed_peft_is_classed(monkeypatch):
    taken, take = {"peft_version"}, options.Options.take
    monkeypatch.setattr(
        options.Options,
        "take",
        lambda self, name, *rest: taken.add(name) or take(self, name, *rest),
    )
    parse()
    fields = {field.name: field for field in dataclasses.fields(peft.LoraConfig)}
    assert fields.keys() - taken - options.HARMLESS - options.REFUSED == set()
    assert options.REFUSED.isdisjoint(taken | options.HARMLESS)
    served = {*kinds.GENERATING_TASKS, *kinds.READING_TASKS}
    assert {task.value for task in peft.TaskType} == {*served, "QUESTION_ANS"}
    assert tuple(map(int, peft.__version__.split(".")[:2])) <= options.CLASSED_PEFT


def test_every_initialisation_of_the_installed_peft_is_classed():
    _, names = typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])
    refusals = {}
    for name in typing.get_args(names):
        try:
            parse(init_lora_weights=name)
        except InvalidArgumentError as error:
            refusals[name] = str(error)
    assert "loftq" in refusals
    assert [name for name, text in refusals.items() if "trained on altered" not in text] == []


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"unsloth_training_method": "qlora"}, None),
        ({"unsloth_training_method": "qlora"} | NEWER, None),
        ({"lora_dtype": None, "lorap_emb_lr": 1e-6}, None),
        ({"use_gradient_checkpointing": "unsloth", "use_cache": True}, None),
        ({"quantization_config": {"load_in_4bit": True}, "merge_weights": True}, None),
        ({"use_zora": False, "zora_group_size": 16} | NEWER, None),
        ({"use_dora": 0, "use_rslora": None}, None),
        ({"task_type": None, "auto_mapping": {"base_model_class": "MyModel"}}, None),
        ({"task_type": "SEQ_2_SEQ_LM"}, None),
        ({"task_type": "CASUAL_LM"}, "'CASUAL_LM' is unknown"),
        ({"max_seq_length": 2048}, "max_seq_length=2048 is ignored"),
        ({"revision": "step-9"}, "revision 'step-9'"),
    ],
    ids=str,
)
def test_keys_that_change_nothing_are_served(engine, tiny, folder, changes, warning):
    edit_config(folder, **changes)
    tiny.judge.check("q-v", [5], engine.generate([greedy([5], folder.name, 2)])[0][0])
    (entry,) = engine.inspector.adapters(folder.name)
    assert warning in entry["warnings"][0] if warning else "warnings" not in entry


def trained_on(name):
    origin = {"base_model_class": name, "parent_library": "transformers.models.x.modeling_x"}
    return {"task_type": None, "auto_mapping": origin}


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_class_that_generates_stands_in_for_the_task(name):
    assert parse(**trained_on(name)) == parse(task_type=None)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"task_type": "QUESTION_ANS"}, "mark answers in a text"),
        ({"task_type": "SEQ_CLS"}, "needs score.weight"),
        ({"task_type": "feature_extraction"}, "can embed, but not generate"),
        ({"task_type": "MASKED_LM"}, "'MASKED_LM' is unknown"),
        (trained_on("Qwen2Model"), "can embed, but not generate"),
        (trained_on("Qwen2ForSequenceClassification"), "needs score.weight"),
        ({"use_mora": True}, "use_mora=True, which is unknown"),
        ({"lora_use_mixer": True}, "lora_use_mixer"),
        ({"zora_config": {"k": 2}}, "zora_config"),
        ({"enable_lora": None, "lora_scale": 0}, "lora_scale=0"),
        ({"gamma": 2} | NEWER, "gamma=2, which is unknown. PEFT 0.99.0"),
        ({"invocation_string": "<check>"}, "in alora_invocation_tokens"),
        ({"lora_alpha": None}, "lora_alpha is null"),
        ({"target_modules": ".*q_proj", "layers_to_transform": 0}, "layers_to_transform"),
        ({"init_lora_weights": "zora"}, "'zora', which is unknown"),
        ({"peft_type": "XLORA"}, "Run it with PEFT"),
        ({"peft_type": "LORA."}, "peft_type must be a name such as LORA"),
        ({"r": 2}, "Its r or rank_pattern is not that of its weights"),
    ],
    ids=str,
)
def test_the_others_are_refused_by_name(engine, folder, changes, words):
    edit_config(folder, **changes)
    with pytest.raises(InvalidArgumentError, match=words):
        engine.generate([greedy([5], folder.name)])


@pytest.mark.parametrize(
    ("config", "vocab"),
    [
        (SAVED, VOCAB + 8),
        (SAVED, VOCAB - 4),
        (SAVED | {"modules_to_save": ["lm_head"]}, VOCAB + 8),
        (SHARED | {"rank_pattern": {"embed_tokens": 4}, "use_rslora": True}, None),
        (SHARED | {"rank_pattern": {"lm_head": 4}, "alpha_pattern": {"embed_tokens": 3}}, None),
        ({"velora_config": {"num_groups": 4}}, None),
        ({"monteclora_config": {"num_samples": 2}}, None),
    ],
    ids=str,
)
def test_tied_and_training_only_options_equal_peft(engine, tiny, tmp_path, config, vocab):
    save_adapter(tiny.adapters / tmp_path.name, tiny.model, config, vocab=vocab)
    if vocab:
        tiny.judge.vocab_sizes[tmp_path.name] = vocab
    check_as_they_load(engine, tiny, [tmp_path.name], 3)


def test_tied_loras_that_drifted_apart_are_served_as_trained(engine, tiny):
    drifted = save_adapter(tiny.adapters / "drifted", tiny.model, SHARED)
    edit_weights(drifted, lambda t: t["base_model.model.lm_head.lora_A.weight"].mul_(-1))
    apart = shutil.copytree(drifted, tiny.adapters / "apart")
    edit_config(
        apart, ensure_weight_tying=False, target_modules=[*SHARED["target_modules"], "lm_head"]
    )
    tiny.judge.check("apart", PROMPT, engine.generate([greedy(PROMPT, "drifted", 2)])[0][0])
    assert "served as it was trained" in engine.inspector.adapters("drifted")[0]["warnings"][0]


def test_a_grown_tied_gpt2_equals_peft(zoo, tmp_path):
    tiny = zoo["gpt2"].copy(tmp_path)
    config = {"modules_to_save": ["lm_head"]} | TIED
    save_adapter(tiny.adapters / "grown", tiny.model, config, vocab=VOCAB + 8)
    tiny.judge.vocab_sizes["grown"] = VOCAB + 8
    with make_engine(tiny) as engine:
        check_as_they_load(engine, tiny, ["grown"], 3)


def test_only_a_causal_lm_task_activates_an_activated_lora(engine, tiny):
    config = {"alora_invocation_tokens": INVOCATION, "modules_to_save": ["input_layernorm"]}
    active = save_adapter(tiny.adapters / "active", tiny.model, config)
    edit_config(dormant := shutil.copytree(active, tiny.adapters / "dormant"), task_type=None)
    check_as_they_load(engine, tiny, ["active", "dormant"], 3)
    on, off = (tiny.judge.logprobs(name, PROMPT)[-1] for name in ("active", "dormant"))
    assert (on - off).abs().max() > 0.1
    assert "never applied" in engine.inspector.adapters("dormant")[0]["warnings"][0]
    assert main(["check", str(dormant), "--model", str(tiny.model), "--verify"]) == 0
