"""Published encoders and encoder-decoders equal their judges through the real server."""

import pytest
import torch
import transformers

from loraplex.loading.download import locate_model
from tests.support import sentences
from tests.support.server import Server
from tests.support.tasks import assert_close, check_generation, check_logits, lora, train
from tests.support.tiny import Tiny

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore::UserWarning")]

TEXTS = ["The lighthouse at Ushant was lit at dusk.", "Éclairs & naïve café talk, 42 times! " * 9]


def serve(tiny):
    return Server.serve(tiny, "--memory=256MiB")


def test_an_embedder(tmp_path):
    tiny = Tiny(locate_model(name := "sentence-transformers/all-MiniLM-L6-v2"), tmp_path)
    judge = sentences.load_embedder(name)
    expected = {None: judge.encode(TEXTS)}
    folder = tmp_path / sentences.add_and_save(judge, tiny, "own", None)
    expected["own"] = sentences.load_embedder(folder).encode(TEXTS)
    with serve(tiny) as server, server.client() as client:
        for adapter, vectors in expected.items():
            assert_close([client.embed(text, adapter) for text in TEXTS], vectors)


def test_a_cross_encoder(tmp_path):
    tiny = Tiny(locate_model(name := "cross-encoder/ms-marco-MiniLM-L6-v2"), tmp_path)
    judge, pairs = sentences.load_cross_encoder(name), [("when was it lit", x) for x in TEXTS]
    expected = {None: judge.predict(pairs)}
    folder = tmp_path / sentences.add_and_save(judge, tiny, "own", "SEQ_CLS")
    expected["own"] = sentences.load_cross_encoder(folder).predict(pairs)
    with serve(tiny) as server, server.client() as client:
        for adapter, scores in expected.items():
            assert_close([client.classify(a, adapter, pair=b).probs[0] for a, b in pairs], scores)


def test_a_tagger(tmp_path):
    tiny = Tiny(locate_model("dslim/bert-base-NER"), tmp_path)
    judge = transformers.AutoModelForTokenClassification.from_pretrained(tiny.model)
    with serve(tiny) as server, server.client() as client:
        rows = client.classify(TEXTS[0]).rows
    with torch.no_grad():
        (expected,) = judge(**tiny.tokenizer(TEXTS[0], return_tensors="pt")).logits
    assert_close([row.logits for row in rows], expected)
    assert "".join(TEXTS[0][slice(*row.span)] for row in rows if row.label != "O") == "Ushant"


def test_classifiers_on_roberta(tmp_path):
    tiny = Tiny(locate_model("FacebookAI/roberta-base"), tmp_path)
    train(tiny, "own", lora("SEQ_CLS", None), 3)
    with serve(tiny) as server, server.client() as client:
        found = client.classify(TEXTS[0], "own", pair=TEXTS[1])
    check_logits(tiny, "own", tiny.tokenizer(*TEXTS), [found.logits])


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5(tmp_path, name):
    tiny, text = Tiny(locate_model(name), tmp_path), "translate English to German: " + TEXTS[0]
    train(tiny, "own", lora(task := "SEQ_2_SEQ_LM"))
    with serve(tiny) as server, server.client() as client:
        for adapter in (None, "own"):
            answer = client.generate(text, adapter, temperature=0, max_tokens=9, logprobs=0)
            check_generation(tiny, adapter, task, tiny.tokenizer.encode(text), answer)
            assert answer.text == tiny.tokenizer.decode(answer.token_ids, skip_special_tokens=True)
