"""Embeddings and reranking equal sentence-transformers."""

import json

import peft
import pytest
import torch

from loraplex import InvalidArgumentError
from loraplex.models.readouts.embedder import POOLINGS
from tests.support import sentences
from tests.support.engines import make_engine, ready_on_submit
from tests.support.folders import edit_json
from tests.support.tasks import (
    TEXTS,
    assert_close,
    load_base,
    lora,
    save_encoder,
    to_classify,
    to_embed,
    train,
)
from tests.support.tiny import Tiny

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.slow]

PROMPTS = {"prompts": {"query": "find the: ", "document": ""}}


@pytest.fixture(scope="module", params=["bert", "llama"])
def served(request, zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedders")
    is_encoder = request.param == "bert"
    tiny = save_encoder(folder, "bert") if is_encoder else Tiny(zoo["llama"].model, folder)
    with make_engine(tiny, max_batch_tokens=16) as engine:
        yield tiny, engine


def check_embeddings(tiny, engine, names, texts=TEXTS, **sampling):
    requests = [to_embed(name, text, **sampling) for name in names for text in texts]
    with ready_on_submit(engine):
        answers = iter(engine.generate(requests))
    for name in names:
        judge = sentences.load_embedder(tiny.adapters / name if name else tiny.model)
        for text in texts:
            expected = judge.encode(text, prompt_name=sampling.get("prompt_name"))
            assert_close(next(answers)[0].embedding, expected, name)


def test_every_pooling_in_one_batch(served):
    tiny, engine = served
    names = [sentences.save_embedder(tiny, mode, mode) for mode in POOLINGS]
    names.append(sentences.save_embedder(tiny, "stages", ["cls", "max"], (20, None, 9)))
    check_embeddings(tiny, engine, names)


def test_prompts(served):
    tiny, engine = served
    names = [
        sentences.save_embedder(tiny, "default", default_prompt_name="query", **PROMPTS),
        sentences.save_embedder(tiny, "unpooled", "weightedmean", pools_prompt=False, **PROMPTS),
    ]
    for sampling in ({}, {"prompt_name": "query"}, {"prompt_name": "document"}):
        check_embeddings(tiny, engine, names, TEXTS[:2], **sampling)
    with pytest.raises(InvalidArgumentError, match=r"no prompt named 'q'.*document"):
        engine.generate([to_embed("default", "a", prompt_name="q")])


def test_a_folder_from_before_version_5(served):
    tiny, engine = served
    folder = tiny.adapters / sentences.save_embedder(tiny, "old", stages=[None])
    width = json.loads((folder / "1_Pooling/config.json").read_text())["embedding_dimension"]
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    files = {
        "1_Pooling/config.json": pooling | {"word_embedding_dimension": width},
        "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": True},
        "config_sentence_transformers.json": {"__version__": {"sentence_transformers": "3.4.1"}},
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(kinds.items())
        ],
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    check_embeddings(tiny, engine, ["old"], [" The Fox\n", TEXTS[2]], truncate=True)
    with pytest.raises(InvalidArgumentError, match="at most 12"):
        engine.generate([to_embed("old", TEXTS[2])])


def test_fewer_dimensions_keep_a_length_of_one(served):
    tiny, engine = served
    name = sentences.save_embedder(tiny, "unit", stages=[None])
    ((answer,),) = engine.generate([to_embed(name, TEXTS[0], dimensions=7)])
    judge = sentences.load_embedder(tiny.adapters / name)
    expected = torch.tensor(judge.encode(TEXTS[0], truncate_dim=7))
    assert_close(answer.embedding, expected / expected.norm())
    with pytest.raises(InvalidArgumentError, match="dimensions must be from 1 to"):
        engine.generate([to_embed(name, "a", dimensions=73)])


def test_a_plain_peft_adapter_gives_the_mean_or_the_last_token(served):
    tiny, engine = served
    name = train(tiny, "plain", lora(task := "FEATURE_EXTRACTION", r".*(query|v_proj)"))
    ((answer,),) = engine.generate([to_embed(name, TEXTS[2])])
    judge = peft.PeftModel.from_pretrained(load_base(tiny, task), tiny.adapters / name)
    with torch.no_grad():
        states = judge(**tiny.tokenizer(TEXTS[2], return_tensors="pt")).last_hidden_state[0]
    assert_close(
        answer.embedding, states[-1] if judge.config.model_type == "llama" else states.mean(0)
    )


def test_a_long_text_is_cut_as_that_library_cuts_it(served):
    tiny, engine = served
    name = sentences.save_embedder(tiny, "cut", "lasttoken", **PROMPTS)
    check_embeddings(tiny, engine, [name], ["0123456789" * 40], truncate=True, prompt_name="query")


def test_an_encoder_embeds_by_itself_and_a_cross_encoder_scores_pairs(tmp_path):
    tiny = save_encoder(tmp_path, "bert")
    name, pairs = sentences.save_cross_encoder(tiny, "rank"), [("fox", text) for text in TEXTS]
    with make_engine(tiny) as engine:
        check_embeddings(tiny, engine, [None])
        answers = engine.generate(to_classify(name, *pair) for pair in pairs)
    expected = sentences.load_cross_encoder(tiny.adapters / name).predict(pairs)
    assert_close([answer.probs[0][0] for (answer,) in answers], expected)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode .*median"),
        ("2_Dense/config.json", {"activation_function": "own.Swish"}, "own.Swish"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("2_Dense/model.safetensors", None, "2_Dense/model.safetensors', which is missing"),
    ],
)
def test_what_is_not_implemented_is_refused(served, file, change, cause):
    tiny, engine = served
    name = sentences.save_embedder(tiny, f"bad-{len(cause)}", stages=[5])
    path = tiny.adapters / name / file
    edit_json(path, **change) if change else path.unlink()
    with pytest.raises(InvalidArgumentError, match=cause):
        engine.generate([to_embed(name, "a")])
