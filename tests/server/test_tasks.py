"""Generation, classes and embeddings from one base model, through the real server."""

import asyncio

import httpx
import openai
import pytest

from loraplex_client import InvalidArgumentError
from loraplex_client.uploads import push_adapter
from tests.support import sentences
from tests.support.server import Server, wait_for
from tests.support.tasks import TEXTS, assert_close, check_logits, lora, train
from tests.support.tiny import Tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MOODS = ["sad", "calm", "glad"]
CHAT = [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": "jumps"}]


@pytest.fixture(scope="module")
def tiny(zoo, tmp_path_factory):
    tiny = zoo["llama"].copy(tmp_path_factory.mktemp("tasks"))
    train(tiny, "moods", lora("SEQ_CLS"), MOODS)
    train(tiny, "reward", lora("SEQ_CLS"), 1)
    train(tiny, "tags", lora("TOKEN_CLS", ["v_proj"]), 4)
    sentences.save_embedder(tiny, "search", "lasttoken", (20, None), prompts={"query": "find"})
    return tiny


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text('none = ["*"]\nnarrow = ["moods"]\n')
    with Server.serve(tiny, "--memory=4MiB", f"--keys={keys}", "--admin-key=admin") as server:
        yield server


def post(server, route, key="none", **body):
    headers = {"authorization": f"Bearer {key}"}
    return httpx.post(
        server.gateway + route, json=body, headers=headers, trust_env=False, timeout=60
    )


def test_a_chat_a_reward_and_an_embedding_share_a_step(tiny, server):
    def crowded_steps():
        steps = [own for own in server.samples() if own.name == "loraplex_step_adapters_bucket"]
        counts = {float(own.labels["le"]): own.value for own in steps}
        return counts[float("inf")] - counts[2]

    async def run():
        async with server.async_client() as client:
            for _ in range(200):  # until they meet, which is up to the threads
                answers = await asyncio.gather(
                    client.generate(CHAT[:1], "full", temperature=0, max_tokens=20, logprobs=0),
                    client.classify(CHAT, "reward"),
                    client.embed(TEXTS[2], "search"),
                )
                if crowded_steps():
                    return answers
        pytest.fail("no step had all three adapters")

    chat, reward, embedding = asyncio.run(run())
    prompt = tiny.tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    tiny.judge.check("full", prompt, chat)
    check_logits(tiny, "reward", tiny.tokenizer.apply_chat_template(CHAT), [reward.logits])
    assert_close(embedding, sentences.load_embedder(tiny.adapters / "search").encode(TEXTS[2]))
    wait_for(lambda: server.metric("requests_total", adapter="search", outcome="ok") > 0)


def test_the_python_client(tiny, client):
    found = client.classify(TEXTS[0], "moods", pair=TEXTS[1])
    check_logits(tiny, "moods", tiny.tokenizer(*TEXTS[:2]), [found.logits])
    assert found.label == MOODS[found.probs.index(max(found.probs))]
    rows, encoded = client.classify(TEXTS[2], "tags").rows, tiny.tokenizer(TEXTS[2])
    check_logits(tiny, "tags", encoded, [row.logits for row in rows])
    assert [row.span for row in rows] == encoded.encodings[0].offsets
    assert len(client.embed("a", "search", dimensions=5, prompt_name="query")) == 5
    with pytest.raises(InvalidArgumentError, match="can embed, but not generate"):
        client.generate("a", "search")
    tasks = {own["name"]: own.get("task") for own in client.adapters()}
    assert [tasks[name] for name in ("moods", "search", "full")] == ["classify", "embed", None]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_openais_client_gets_embeddings(tiny, server, options):
    answer = server.openai().embeddings.create(model="search", input=TEXTS, **options)
    judge = sentences.load_embedder(tiny.adapters / "search")
    assert_close([own.embedding for own in answer.data], [judge.encode(x).tolist() for x in TEXTS])
    assert [own.index for own in answer.data] == [0, 1, 2]
    assert answer.usage.prompt_tokens == int(judge.preprocess(TEXTS)["attention_mask"].sum())


def test_classify(tiny, server):
    inputs = [TEXTS[0], TEXTS[1:], {"text": "a", "text_pair": "b"}]
    answer = post(server, "/classify", model="moods", input=inputs).json()
    for entry, texts in zip(answer["data"], [TEXTS[:1], TEXTS[1:], "ab"], strict=True):
        check_logits(tiny, "moods", tiny.tokenizer(*texts), [entry["logits"]])
        assert entry["label"] == MOODS[entry["probs"].index(max(entry["probs"]))]
        assert (entry["num_classes"], sum(entry["probs"])) == (3, pytest.approx(1))

    (entry,) = post(server, "/classify", model="reward", messages=CHAT).json()["data"]
    check_logits(tiny, "reward", tiny.tokenizer.apply_chat_template(CHAT), [entry["logits"]])
    (entry,) = post(server, "/classify", model="tags", input=TEXTS[0]).json()["data"]
    assert "".join(TEXTS[0][own["start"] : own["end"]] for own in entry["tokens"]) == TEXTS[0]


def test_rerank(server):
    pairs = [["fox", text] for text in TEXTS]
    scores = post(server, "/classify", model="reward", input=pairs).json()["data"]
    best = sorted(scores, key=lambda own: -own["probs"][0])[:2]
    answer = post(server, "/v1/rerank", model="reward", query="fox", documents=TEXTS, top_n=2)
    assert answer.json()["results"] == [
        {
            "index": own["index"],
            "relevance_score": pytest.approx(own["probs"][0]),
            "document": {"text": TEXTS[own["index"]]},
        }
        for own in best
    ]


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/v1/completions", {"model": "moods", "prompt": "a"}, 400, "POST /classify"),
        ("/classify", {"model": "search", "input": "a"}, 400, "POST /v1/embeddings"),
        ("/classify", {"model": "moods", "input": []}, 400, "1 to 2048 inputs"),
        ("/classify", {"model": "moods", "input": [None]}, 400, "must hold texts"),
        ("/classify", {"model": "moods", "input": ["a", "1" * 400]}, 400, "set truncate"),
        ("/classify", {"model": "moods", "input": "a", "softmax": False}, 400, "softmax"),
        ("/classify", {"model": "reward", "input": "a", "key": "narrow"}, 404, "reward"),
        ("/v1/embeddings", {"model": "search", "input": "a", "key": "x"}, 401, "API key"),
        ("/v1/embeddings", {"model": "search", "input": "a", "dimensions": 0}, 400, "dimensions"),
        ("/v1/rerank", {"model": "moods", "query": "a", "documents": ["b"]}, 400, "one score"),
    ],
)
def test_a_bad_request_names_its_fault(server, route, body, status, cause):
    answer = post(server, route, **body)
    assert answer.status_code == status
    assert cause in answer.json()["error"]["message"]


def test_an_embedder_is_pushed_with_its_modules(tiny, server, tmp_path):
    folder = tmp_path / sentences.save_embedder(Tiny(tiny.model, tmp_path), "new", "max", [6])
    with pytest.raises(openai.NotFoundError):
        server.openai().embeddings.create(model="new", input="a")
    push_adapter(server.gateway, "admin", "new", folder)
    (found,) = server.openai().embeddings.create(model="new", input="a").data
    assert_close(found.embedding, sentences.load_embedder(folder).encode("a"))
