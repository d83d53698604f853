"""Classifiers and reward models equal PEFT, on encoders and beside chat adapters."""

import peft
import pytest
import torch
import transformers

from loraplex import InvalidArgumentError, Request
from tests.support.engines import greedy, make_engine, ready_on_submit
from tests.support.folders import edit_json, edit_weights
from tests.support.tasks import (
    ENCODERS,
    LENGTH,
    TEXTS,
    assert_close,
    check_logits,
    lora,
    save_encoder,
    to_classify,
    train,
)
from tests.support.twins import save_twin

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MOODS = ["sad", "calm", "glad"]
# The parts of a head that PEFT does not save unless it is told to, and no published base has.
UNSAVED = {"distilbert": ["pre_classifier"], "deberta-v2": ["pooler"], "modernbert": ["head"]}
TARGETS = r".*\.\d+\..*(query|value|dense|_proj|_lin|lin1|Wqkv|Wo|_h)"


def train_classifiers(tiny, kind=None):
    targets, saved = "all-linear", UNSAVED.get(kind)
    return [
        train(tiny, "moods", lora("SEQ_CLS", targets, modules_to_save=saved), MOODS),
        train(tiny, "reward", lora("SEQ_CLS", targets, modules_to_save=saved, use_dora=True), 1),
        train(tiny, "tags", lora("TOKEN_CLS", TARGETS, modules_to_save=saved), 5),
    ]


def check_all(engine, tiny, names):
    inputs = [(text, None) for text in TEXTS] + [(TEXTS[0], TEXTS[2])]
    requests = [to_classify(name, *texts) for texts in inputs for name in names]
    with ready_on_submit(engine):
        answers = engine.generate(requests)
    for request, (answer,) in zip(requests, answers, strict=True):
        encoded = tiny.tokenizer(request.text, request.text_pair)
        check_logits(tiny, request.adapter, encoded, answer.logits)
        assert answer.num_input_tokens == len(encoded["input_ids"])
    assert engine.info()["kv_pages"] == 0


@pytest.fixture(scope="module")
def tiny(zoo, tmp_path_factory):
    tiny = zoo["llama"].copy(tmp_path_factory.mktemp("classifiers"))
    train_classifiers(tiny)
    return tiny


@pytest.fixture(scope="module")
def engine(tiny):
    with make_engine(tiny, max_batch_tokens=16) as engine:
        yield engine


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    tiny = save_encoder(tmp_path_factory.mktemp("bert"), "bert")
    train_classifiers(tiny)
    with make_engine(tiny) as engine:
        yield tiny, engine


@pytest.mark.parametrize("kind", ENCODERS)
def test_classifiers_on_an_encoder(tmp_path, kind):
    tiny = save_encoder(tmp_path, kind)
    names = train_classifiers(tiny, kind)
    with make_engine(tiny) as engine:
        way = "by sequence" if kind == "deberta-v2" else "packed"
        assert way in engine.info()["model_impl"]
        check_all(engine, tiny, names)


def test_classifiers_on_a_causal_model_in_chunks(tiny, engine):
    check_all(engine, tiny, ["moods", "reward", "tags"])


@pytest.mark.parametrize("kind", ["gpt_neox", "bloom"])
def test_classifiers_on_a_hosted_model(tmp_path, kind):
    tiny = save_twin(tmp_path, kind)
    names = train_classifiers(tiny)
    with make_engine(tiny, max_batch_tokens=16) as engine:
        check_all(engine, tiny, names)


@pytest.mark.usefixtures("forked_ranks")
def test_classifiers_on_two_ranks(tiny):
    with make_engine(tiny, tensor_parallel=2) as engine:
        check_all(engine, tiny, ["moods", "tags"])


def test_other_methods_classify(tiny, engine, bert):
    for own, served in ((tiny, engine), bert):
        configs = {
            "ia3": peft.IA3Config(task_type="SEQ_CLS"),
            "prompt": peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=5),
            "norms": lora("SEQ_CLS", None, modules_to_save=["LayerNorm", "norm"], bias="all"),
        }
        check_all(served, own, [train(own, name, config, 2) for name, config in configs.items()])


def test_a_base_with_a_head_classifies_by_itself(tmp_path):
    auto_class = transformers.AutoModelForSequenceClassification
    tiny = save_encoder(tmp_path, "roberta", auto_class)
    with make_engine(tiny) as engine:
        ((answer,),) = engine.generate([to_classify(None, TEXTS[0])])
    with torch.no_grad():
        inputs = tiny.tokenizer(TEXTS[0], return_tensors="pt")
        assert_close(answer.logits, auto_class.from_pretrained(tiny.model)(**inputs).logits)


def test_labels_probabilities_and_offsets(tiny, engine):
    requests = [to_classify(name, TEXTS[2]) for name in ("moods", "reward", "tags")]
    (moods,), (reward,), (tags,) = engine.generate(requests)
    assert (moods.labels, reward.labels, len(tags.labels)) == (MOODS, ["LABEL_0"], 5)
    assert_close(moods.probs, torch.tensor(moods.logits).softmax(-1))
    assert_close(reward.probs, torch.tensor(reward.logits).sigmoid())
    assert tags.offsets == tiny.tokenizer(TEXTS[2], return_offsets_mapping=True)["offset_mapping"]


def test_messages_are_scored_as_a_finished_chat(tiny, engine):
    chat = [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": "jumps"}]
    request = Request(messages=chat, adapter="reward", task="classify")
    for _ in range(2):  # the second time from the prefix cache
        ((answer,),) = engine.generate([request])
        check_logits(tiny, "reward", tiny.tokenizer.apply_chat_template(chat), answer.logits)
    assert answer.num_cached_tokens == 16


@pytest.mark.parametrize("lengths", [(90,), (90, 3), (3, 90), (50, 51), (51, 50), (50, 50)])
def test_long_input_is_refused_unless_it_may_be_cut(bert, lengths):
    tiny, engine = bert
    texts = [("0123456789" * 9)[:length] for length in lengths]
    with pytest.raises(InvalidArgumentError, match=f"at most {LENGTH}. Shorten it, or set trunc"):
        engine.generate([to_classify("moods", *texts)])
    ((answer,),) = engine.generate([to_classify("moods", *texts, truncate=True)])
    check_logits(tiny, "moods", tiny.tokenizer(*texts, truncation=True), answer.logits)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (greedy([5], "moods"), "'moods' can classify, but not generate. Use POST /classify"),
        (to_classify("full", "a"), "'full' can generate, but not classify. .*/v1/chat/completions"),
        (to_classify(None, "a"), "the base model can generate, but not classify"),
        (to_classify("moods", "a", temperature=1), "temperature has no meaning"),
        (to_classify("moods", ""), "the prompt is empty"),
        (to_classify("moods:0.5+full:1", "a"), "has a head"),
        (Request(text="a", task="rank"), "task must be generate or classify or embed"),
        (
            Request(text="a", text_pair="b"),
            "text_pair is a string that goes with a text to classify",
        ),
    ],
)
def test_a_wrong_request_names_its_fault(engine, request_, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        engine.generate([request_])


def test_a_head_that_peft_would_draw_at_random_is_refused(tmp_path):
    tiny = save_encoder(tmp_path, "deberta-v2")
    train(tiny, "pooler", lora("SEQ_CLS", None), 2)
    cause = "needs pooler.dense.weight, pooler.dense.bias, which it did not save"
    with make_engine(tiny) as engine, pytest.raises(InvalidArgumentError, match=cause):
        engine.generate([to_classify("pooler", "a")])


def test_faults_in_a_head_are_refused(tiny, tmp_path):
    tiny, key = tiny.copy(tmp_path), "base_model.model.score.weight"
    edit_weights(tiny.adapters / "moods", lambda own: own.pop(key))
    edit_weights(tiny.adapters / "reward", lambda own: own.update({key: torch.ones(1, 70)}))
    edit_json(tiny.adapters / "tags" / "adapter_config.json", task_type="CAUSAL_LM")
    causes = {"moods": "needs score.weight", "reward": r"is \[1, 70\]", "tags": "set task_type"}
    with make_engine(tiny) as engine:
        for name, cause in causes.items():
            with pytest.raises(InvalidArgumentError, match=cause):
                engine.generate([to_classify(name, "a")])
